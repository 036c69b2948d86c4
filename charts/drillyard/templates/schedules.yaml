{{- /* What the hook reads: the cluster file, the recipes and their files, side by side. */}}
{{- $owned := dict "version" 1 "owner" (print .Release.Namespace "/" .Release.Name) }}
{{- $_ := set $owned "namespace" .Release.Namespace }}
{{- if not (include "drillyard.onKubeflow" .) }}
{{- $_ := set $owned "runner" "kubernetes" }}
{{- end }}
{{- with .Values.kubeflow.version }}
{{- $_ := set $owned "pipelines_version" . }}
{{- end }}

{{- $cluster := merge (deepCopy .Values.steps) $owned }}
{{- range $key, $value := dict
  "image" .Values.image
  "image_pull_secrets" .Values.imagePullSecrets
  "service_account" (include "drillyard.stepsAccount" .)
  "ca_bundle" (.Values.caBundle).configMap
  "secret" (include "drillyard.stepsSecret" .)
  "store" (include "drillyard.store" .)
  "tracking_uri" (include "drillyard.trackingUri" .)
  "registry_uri" .Values.mlflow.registryUri
  "s3_endpoint" (include "drillyard.s3Endpoint" .)
}}
{{- if $value }}{{ $_ := set $cluster $key $value }}{{ end }}
{{- end }}
{{- with .Values.store.region }}
{{- $_ := set $cluster "environment" (merge (dict "AWS_DEFAULT_REGION" .) ($cluster.environment | default dict)) }}
{{- end }}

{{- $schedules := list }}
{{- range $name, $settings := .Values.schedules }}
{{- if $settings }}
{{- $schedule := set (deepCopy $settings) "name" $name }}
{{- if get $.Values.recipes $schedule.recipe }}
{{- $_ := set $schedule "recipe" (print $schedule.recipe ".recipe.yaml") }}
{{- end }}
{{- /* A schedule's own variables add to the others, so that it does not lose the region. */}}
{{- if hasKey $schedule "environment" }}
{{- $_ := set $schedule "environment" (mergeOverwrite dict ($cluster.environment | default dict) $schedule.environment) }}
{{- end }}
{{- $schedules = append $schedules $schedule }}
{{- end }}
{{- end }}
{{- /* The cluster file says null, which Helm may drop from values. */}}
{{- range append $schedules $cluster }}
{{- if kindIs "bool" .shared_memory }}{{ $_ := set . "shared_memory" nil }}{{ end }}
{{- end }}
{{- $_ := set $cluster "schedules" $schedules }}

{{- $data := dict "cluster.yaml" (toYaml $cluster) "no-schedules.yaml" (toYaml $owned) }}
{{- range $name, $recipe := .Values.recipes }}
{{- if $recipe }}
{{- $_ := set $data (print $name ".recipe.yaml") (ternary $recipe (toYaml $recipe) (kindIs "string" $recipe)) }}
{{- end }}
{{- end }}
{{- range $name, $text := .Values.files }}
{{- if hasKey $data $name }}{{ fail (printf "files: the chart writes its own %s. Rename yours." $name) }}{{ end }}
{{- $_ := set $data $name $text }}
{{- end }}
{{- $bytes := 0 }}
{{- range $data }}{{ $bytes = add $bytes (len .) }}{{ end }}
{{- if gt $bytes 262144 }}
{{- fail "recipes and files exceed the limit of 256 KiB. Put large files in a derived image, or use `drillyard schedule`." }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "drillyard.metadata" (list . "sync") | nindent 2 }}
data:
  {{- toYaml $data | nindent 2 }}
