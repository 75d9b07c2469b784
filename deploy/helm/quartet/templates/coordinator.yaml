{{- if .Values.config }}
{{- $context := dict "root" . "role" "coordinator" }}
{{- $trainer := include "quartet.addresses" (dict "root" . "role" "trainer") | fromJsonArray | first }}
{{- $args := list "train" .Values.config (printf "services.trainer=%s" $trainer) "services.wait=1800" }}
{{- range list "rollout" "reward" }}
{{- $args = append $args (printf "services.%s=%s" . (include "quartet.addresses" (dict "root" $ "role" .))) }}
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
      labels: {{- include "quartet.labels" $context | nindent 8 }}
    spec:
      restartPolicy: Never
      {{- include "quartet.pod" (merge (dict "args" (concat $args .Values.overrides)) $context) | nindent 6 }}
{{- end }}
