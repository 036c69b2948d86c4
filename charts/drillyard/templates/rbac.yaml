{{- define "drillyard.stepRules" -}}
{{- /* What Argo's executor and Kubeflow's driver and launcher ask for. The steps themselves call only for a TrainJob. */ -}}
- {apiGroups: [argoproj.io], resources: [workflowtaskresults], verbs: [create, patch]}
- {apiGroups: [""], resources: [pods], verbs: [get]}
- {apiGroups: [""], resources: [configmaps], resourceNames: [kfp-launcher], verbs: [get]}
{{- /* An empty list of names would mean every Secret. */}}
{{- with .Values.kubeflow.artifactSecrets }}
- {apiGroups: [""], resources: [secrets], resourceNames: {{ toJson . }}, verbs: [get]}
{{- end }}
{{- $nodes := 1 }}
{{- range append (values .Values.schedules | compact) .Values.steps }}
{{- $nodes = max $nodes (.nodes | default 1) }}
{{- end }}
{{- if gt $nodes 1 }}
- {apiGroups: [trainer.kubeflow.org], resources: [trainjobs], verbs: [create, get, delete]}
{{- end }}
{{- range .Values.rbac.extraRules }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "drillyard.syncRules" -}}
{{- /* Only multi-user Kubeflow asks Kubernetes who may call it. Its name for recurring runs is jobs. */}}
{{- if .Values.kubeflow.multiUser -}}
- {apiGroups: [pipelines.kubeflow.org], resources: [experiments], verbs: [get, list, create]}
- {apiGroups: [pipelines.kubeflow.org], resources: [jobs], verbs: [list, create, delete]}
{{- end }}
{{- end }}

{{- range $account, $rules := dict "steps" (include "drillyard.stepRules" .) "sync" (include "drillyard.syncRules" .) }}
{{- $self := list $ $account }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "drillyard.metadata" $self | nindent 2 }}
  annotations: {{ toJson $.Values.rbac.serviceAccountAnnotations }}
automountServiceAccountToken: {{ eq $account "steps" }}
imagePullSecrets: {{ include "drillyard.pullSecrets" $ }}
{{- if $rules }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "drillyard.metadata" $self | nindent 2 }}
rules:
  {{- $rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "drillyard.metadata" $self | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ include "drillyard.name" $self }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "drillyard.name" $self }}, namespace: {{ quote $.Release.Namespace }}}
{{- end }}
{{- end }}
