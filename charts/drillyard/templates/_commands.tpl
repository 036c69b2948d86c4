{{/* What the pods that run a `drillyard` command share. */}}

{{/* Their volumes: the cluster file with its recipes, a working folder, and certificates. */}}
{{- define "drillyard.commandVolumes" -}}
- {name: settings, configMap: {name: {{ include "drillyard.name" (list . "sync") }}}}
- {name: tmp, emptyDir: {}}
{{- $sources := list }}
{{- range compact (list (.Values.caBundle).configMap (and .Values.kubeflow.dspa "openshift-service-ca.crt")) | uniq }}
{{- $sources = append $sources (dict "configMap" (dict "name" .)) }}
{{- end }}
- {name: ca, projected: {sources: {{ toJson $sources }}}}
{{- end }}

{{/* Their container. The caller continues `volumeMounts`, and adds `env`. */}}
{{- define "drillyard.commandContainer" -}}
image: {{ .Values.services.image | default .Values.image | quote }}
{{ include "drillyard.confined" . }}
resources: {{ toJson .Values.hook.resources }}
terminationMessagePolicy: FallbackToLogsOnError
workingDir: /tmp
volumeMounts:
  - {name: settings, mountPath: /etc/drillyard, readOnly: true}
  - {name: tmp, mountPath: /tmp}
  - {name: ca, mountPath: /etc/ca-bundle, readOnly: true}
{{- end }}

{{- define "drillyard.commandVariables" -}}
- {name: HOME, value: /tmp}
- {name: DRILLYARD_CA_FOLDER, value: /etc/ca-bundle}
{{- end }}

{{/* The `envFrom` and `env` of one that uses the store and MLflow as a step does. */}}
{{- define "drillyard.asStep" -}}
{{- with include "drillyard.stepsSecret" . -}}
envFrom: [{secretRef: {name: {{ quote . }}}}]
{{ end -}}
env:
  {{- include "drillyard.commandVariables" . | nindent 2 }}
  {{- $services := dict
    "DRILLYARD_STORE" (include "drillyard.store" .)
    "MLFLOW_TRACKING_URI" (include "drillyard.trackingUri" .)
    "MLFLOW_REGISTRY_URI" .Values.mlflow.registryUri
    "AWS_ENDPOINT_URL" (include "drillyard.s3Endpoint" .)
    "AWS_DEFAULT_REGION" .Values.store.region
  }}
  {{- range $name, $value := merge $services (.Values.steps.environment | default dict) }}
  {{- if $value }}
  - {name: {{ quote $name }}, value: {{ replace "$" "$$" $value | quote }}}
  {{- end }}
  {{- end }}
{{- end }}
