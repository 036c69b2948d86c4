{{/*
One server of the trial profile, with its volume at /data. The caller continues it with the container's own keys.
Takes (dict "root" "component" "port" "user").
*/}}
{{- define "drillyard.trialServer" -}}
{{- $self := list .root .component }}
{{- $values := get .root.Values.trial .component -}}
{{ include "drillyard.service" (append $self .port) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "drillyard.metadata" $self | nindent 2 }}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: {{ quote $values.storage }}}}
  {{- with .root.Values.trial.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "drillyard.metadata" $self | nindent 2 }}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "drillyard.selector" $self | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "drillyard.podLabels" $self | nindent 8 }}
    spec:
      {{- include "drillyard.pod" (list .root .user) | nindent 6 }}
      volumes:
        - {name: data, persistentVolumeClaim: {claimName: {{ include "drillyard.name" $self }}}}
        - {name: tmp, emptyDir: {}}
      containers:
        - name: {{ .component }}
          image: {{ quote $values.image }}
          {{- include "drillyard.confined" . | nindent 10 }}
          resources: {{ toJson $values.resources }}
          ports:
            - containerPort: {{ .port }}
          readinessProbe: {tcpSocket: {port: {{ .port }}}, periodSeconds: 5}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
{{- end }}
