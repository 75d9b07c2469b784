{{- range $role := list "rollout" "trainer" "critic" "reward" }}
{{- $own := get $.Values $role }}
{{- if $own.replicas }}
{{- $trains := has $role (list "trainer" "critic") }}
{{- $context := dict "root" $ "role" $role }}
{{- $port := include "quartet.port" $context }}
{{- $args := list "serve" (ternary "trainer" $role $trains) "--listen" (printf "0.0.0.0:%s" $port) }}
{{- if $trains }}
{{- $args = concat $args (list "--root" "/srv/work" "--ranks" (toString (max 1 $own.gpus))) }}
{{- else if gt (int $own.gpus) 1 }}
{{- $args = concat $args (list "--gpus" (toString $own.gpus)) }}
{{- end }}
{{- if eq (toString $.Values.trustRemoteCode) "true" }}
{{- $args = append $args "--trust-remote-code" }}
{{- end }}
{{- range $own.functions }}
{{- $args = concat $args (list "--function" .) }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "quartet.name" $context }}
  labels: {{- include "quartet.labels" $context | nindent 4 }}
spec:
  clusterIP: None
  # A trainer is ready only once its ranks have found each other by name.
  publishNotReadyAddresses: true
  selector: {{- include "quartet.labels" $context | nindent 4 }}
  ports: [{ name: grpc, port: {{ $port }} }]
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "quartet.name" $context }}
  labels: {{- include "quartet.labels" $context | nindent 4 }}
spec:
  serviceName: {{ include "quartet.name" $context }}
  replicas: {{ $own.replicas }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "quartet.labels" $context | nindent 6 }}
  template:
    metadata:
      {{- include "quartet.podMetadata" $context | nindent 6 }}
    spec:
      {{- include "quartet.pod" (merge (dict "args" $args) $context) | nindent 6 }}
            {{- if $trains }}
            - { name: WORLD_SIZE, value: {{ quote $own.replicas }} }
            - { name: MASTER_ADDR, value: {{ include "quartet.host" (merge (dict "index" 0) $context) }} }
            - name: RANK
              valueFrom:
                fieldRef: { fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']" }
            {{- end }}
          readinessProbe:
            # Of a trainer's pods, only the first listens.
            exec:
              command: [sh, -c, '[ "${RANK:-0}" != 0 ] || {{ include "quartet.command" $context | fromJsonArray | join " " }} health 127.0.0.1:{{ $port }}']
            periodSeconds: 30
            timeoutSeconds: 15
{{- end }}
{{- end }}
