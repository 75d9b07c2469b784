{{/* Each template takes a dict of `root`, the chart's context, and `role`. */}}

{{- define "quartet.name" -}}
{{ .root.Release.Name }}-{{ .role }}
{{- end }}

{{- define "quartet.labels" -}}
app.kubernetes.io/name: quartet
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
app.kubernetes.io/component: {{ .role }}
{{- end }}

{{- define "quartet.port" -}}
{{ get (dict "rollout" 7101 "trainer" 7102 "critic" 7102 "reward" 7103) .role }}
{{- end }}

{{/* This template also takes `index`. */}}
{{- define "quartet.host" -}}
{{ include "quartet.name" . }}-{{ .index }}.{{ include "quartet.name" . }}
{{- end }}

{{/* Every pod's address, as a JSON list, which is also TOML. */}}
{{- define "quartet.addresses" -}}
{{- $addresses := list }}
{{- range $index := until (int (get .root.Values .role).replicas) }}
{{- $host := include "quartet.host" (merge (dict "index" $index) $) }}
{{- $addresses = append $addresses (printf "%s:%s" $host (include "quartet.port" $)) }}
{{- end }}
{{- toJson $addresses }}
{{- end }}

{{/* This is not empty for the pods whose NCCL traffic leaves the node, once `rdma` is set. */}}
{{- define "quartet.usesRdma" -}}
{{- $rdma := .root.Values.rdma }}
{{- if and (or $rdma.resources $rdma.annotations) (has .role (list "trainer" "critic" "rollout")) }}true{{ end }}
{{- end }}

{{/*
The command that runs Quartet, as a JSON list. RDMA needs IPC_LOCK, but Kubernetes gives an added
capability only to root. So such a pod starts as root, and keeps that one on becoming user 1000.
*/}}
{{- define "quartet.command" -}}
{{- if include "quartet.usesRdma" . -}}
["setpriv", "--reuid=1000", "--inh-caps=-all,+ipc_lock", "--ambient-caps=+ipc_lock", "quartet"]
{{- else -}}
["quartet"]
{{- end }}
{{- end }}

{{- define "quartet.podMetadata" -}}
{{- $annotations := deepCopy ((get .root.Values .role).annotations | default dict) }}
{{- if include "quartet.usesRdma" . }}
{{- $annotations = merge $annotations (.root.Values.rdma.annotations | default dict) }}
{{- end -}}
labels: {{- include "quartet.labels" . | nindent 2 }}
{{- with $annotations }}
annotations:
  {{- range $name, $value := . }}
  {{ quote $name }}: {{ quote $value }}
  {{- end }}
{{- end }}
{{- end }}

{{/* A pod's spec, ending inside its container's `env`. Also takes `args`. */}}
{{- define "quartet.pod" -}}
{{- $values := .root.Values }}
{{- $own := get $values .role }}
{{- $shares := or (has .role (list "coordinator" "trainer" "critic")) $own.functions }}
{{- $rdma := include "quartet.usesRdma" . }}
{{- $limits := $own.gpus | empty | ternary dict (dict "nvidia.com/gpu" $own.gpus) }}
{{- $limits = merge $limits (dig "limits" dict ($own.resources | default dict)) }}
{{- $defaults := dict "QUARTET_CERTS" "/srv/certs" }}
{{- if not (keys $limits | join " " | contains "nvidia.com/") }}
{{- /* NVIDIA's base image asks its container runtime for every GPU of the node. */}}
{{- $_ := set $defaults "NVIDIA_VISIBLE_DEVICES" "void" }}
{{- end }}
{{- if $rdma }}
{{- range $name, $amount := $values.rdma.resources }}
{{- if not (hasKey $limits $name) }}{{ $_ := set $limits $name $amount }}{{ end }}
{{- end }}
{{- $_ := set $defaults "HOME" "/home/quartet" }}
{{- end }}
{{- $resources := deepCopy ($own.resources | default dict) }}
{{- with $limits }}{{ $_ := set $resources "limits" . }}{{ end -}}
automountServiceAccountToken: false
enableServiceLinks: false
imagePullSecrets: {{ toJson $values.image.pullSecrets }}
nodeSelector: {{ toJson $own.nodeSelector }}
tolerations: {{ toJson $own.tolerations }}
securityContext: { runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch }
volumes:
  - { name: certs, secret: { secretName: {{ $values.certsSecret | quote }}, defaultMode: 288 } }
  - {{ toJson (merge (dict "name" "cache") ($own.cache | default $values.cache | default (dict "emptyDir" dict))) }}
  - { name: shm, emptyDir: { medium: Memory } }
  {{- if $shares }}
  - { name: work, persistentVolumeClaim: { claimName: {{ $values.claim | quote }} } }
  {{- end }}
terminationGracePeriodSeconds: 300
containers:
  - name: {{ .role }}
    image: "{{ $values.image.prefix }}-{{ $own.target | default .role }}:{{ $values.image.tag | default .root.Chart.AppVersion }}"
    {{- if $rdma }}
    command: {{ include "quartet.command" . }}
    {{- end }}
    args: {{ toJson .args }}
    resources: {{ toJson $resources }}
    securityContext:
      allowPrivilegeEscalation: false
      {{- if $rdma }}
      runAsNonRoot: false
      runAsUser: 0
      runAsGroup: 1000
      capabilities: { drop: [ALL], add: [IPC_LOCK, SETUID] }
      {{- else }}
      capabilities: { drop: [ALL] }
      {{- end }}
    volumeMounts:
      - { name: certs, mountPath: /srv/certs, readOnly: true }
      - { name: cache, mountPath: /srv/cache }
      - { name: shm, mountPath: /dev/shm }
      {{- if $shares }}
      - { name: work, mountPath: /srv/work, readOnly: {{ eq .role "reward" }} }
    workingDir: /srv/work
      {{- end }}
    {{- with compact (list $values.envSecret $own.envSecret) }}
    envFrom:
      {{- range . }}
      - secretRef: { name: {{ quote . }} }
      {{- end }}
    {{- end }}
    env:
      {{- range $name, $value := mergeOverwrite $defaults ($values.env | default dict) ($own.env | default dict) }}
      - { name: {{ quote $name }}, value: {{ quote $value }} }
      {{- end }}
{{- end }}
