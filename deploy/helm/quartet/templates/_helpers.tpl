{{/* Each takes a dict of `root`, the chart's context, and `role`. */}}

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

{{/* Also takes `index`. */}}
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

{{/* A pod's spec, ending inside its container's `env`. Also takes `args`. */}}
{{- define "quartet.pod" -}}
{{- $values := .root.Values }}
{{- $own := get $values .role }}
{{- $shares := or (has .role (list "coordinator" "trainer" "critic")) $own.functions }}
{{- $gpus := $own.gpus | empty | ternary dict (dict "limits" (dict "nvidia.com/gpu" $own.gpus)) -}}
automountServiceAccountToken: false
enableServiceLinks: false
imagePullSecrets: {{ toJson $values.image.pullSecrets }}
nodeSelector: {{ toJson $own.nodeSelector }}
tolerations: {{ toJson $own.tolerations }}
securityContext: { runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch }
volumes:
  - { name: certs, secret: { secretName: {{ $values.certsSecret | quote }}, defaultMode: 288 } }
  - { name: cache, emptyDir: {} }
  - { name: shm, emptyDir: { medium: Memory } }
  {{- if $shares }}
  - { name: work, persistentVolumeClaim: { claimName: {{ $values.claim | quote }} } }
  {{- end }}
terminationGracePeriodSeconds: 300
containers:
  - name: {{ .role }}
    image: "{{ $values.image.prefix }}-{{ $own.target | default .role }}:{{ $values.image.tag | default .root.Chart.AppVersion }}"
    args: {{ toJson .args }}
    resources: {{ toJson (merge $gpus $own.resources) }}
    securityContext: { allowPrivilegeEscalation: false, capabilities: { drop: [ALL] } }
    volumeMounts:
      - { name: certs, mountPath: /srv/certs, readOnly: true }
      - { name: cache, mountPath: /srv/cache }
      - { name: shm, mountPath: /dev/shm }
      {{- if $shares }}
      - { name: work, mountPath: /srv/work, readOnly: {{ eq .role "reward" }} }
    workingDir: /srv/work
      {{- end }}
    {{- with $values.envSecret }}
    envFrom: [{ secretRef: { name: {{ quote . }} } }]
    {{- end }}
    env:
      - { name: QUARTET_CERTS, value: /srv/certs }
      {{- range $name, $value := $values.env }}
      - { name: {{ quote $name }}, value: {{ quote $value }} }
      {{- end }}
{{- end }}
