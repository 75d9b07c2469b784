{{- if .Values.config }}
{{- $context := dict "root" . "role" "coordinator" }}
{{- $args := list "train" .Values.config "services.wait=1800" }}
{{- range $role := list "trainer" "critic" "rollout" "reward" }}
{{- $addresses := include "quartet.addresses" (dict "root" $ "role" $role) }}
{{- if ne $addresses "[]" }}
{{- if has $role (list "trainer" "critic") }}
{{- $addresses = $addresses | fromJsonArray | first }}
{{- end }}
{{- $args = append $args (printf "services.%s=%s" $role $addresses) }}
{{- end }}
{{- end }}
apiVersion: batch/v1
kind: Job
metadata:
  # A job cannot be changed, so each revision has its own.
  name: {{ include "quartet.name" $context }}-{{ .Release.Revision }}
  labels: {{- include "quartet.labels" $context | nindent 4 }}
spec:
  # A new pod resumes from the last checkpoint, which cannot cure bad config or data.
  podFailurePolicy:
    rules:
      - { action: FailJob, onExitCodes: { operator: In, values: [2] } }
  template:
    metadata:
      {{- include "quartet.podMetadata" $context | nindent 6 }}
    spec:
      restartPolicy: Never
      {{- include "quartet.pod" (merge (dict "args" (concat $args .Values.overrides)) $context) | nindent 6 }}
{{- end }}
