{{- /* Kubeflow takes recurring runs only through its API, so a Job tells it of each change. */}}
{{- $self := list . "sync" }}
{{- range $name, $hook := dict
  "sync" (dict "events" "post-install,post-upgrade,post-rollback" "file" "cluster.yaml")
  "unsync" (dict "events" "pre-delete" "file" "no-schedules.yaml")
}}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "drillyard.metadata" (list $ $name) | nindent 2 }}
  annotations:
    helm.sh/hook: {{ $hook.events }}
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 4
  activeDeadlineSeconds: 1800
  ttlSecondsAfterFinished: 86400
  {{- /* Exit code 2 is a mistake in the values, which no retry mends. */}}
  podFailurePolicy:
    rules:
      - {action: FailJob, onExitCodes: {containerName: sync, operator: In, values: [2]}}
  template:
    metadata:
      labels:
        {{- include "drillyard.podLabels" $self | nindent 8 }}
    spec:
      {{- include "drillyard.pod" (list $ 10001) | nindent 6 }}
      serviceAccountName: {{ include "drillyard.name" $self }}
      restartPolicy: Never
      volumes:
        - {name: settings, configMap: {name: {{ include "drillyard.name" $self }}}}
        - {name: tmp, emptyDir: {}}
        {{- if $.Values.kubeflow.multiUser }}
        - name: token
          projected:
            sources:
              - serviceAccountToken: {path: token, audience: pipelines.kubeflow.org, expirationSeconds: 3600}
        {{- end }}
      containers:
        - name: sync
          image: {{ $.Values.services.image | default $.Values.image | quote }}
          command: [drillyard, schedule, --sync, /etc/drillyard/{{ $hook.file }}]
          {{- include "drillyard.confined" $ | nindent 10 }}
          resources: {{ toJson $.Values.hook.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          workingDir: /tmp
          volumeMounts:
            - {name: settings, mountPath: /etc/drillyard, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- if $.Values.kubeflow.multiUser }}
            - {name: token, mountPath: /var/run/secrets/kubeflow/pipelines, readOnly: true}
            {{- end }}
          env:
            - {name: HOME, value: /tmp}
            - {name: KF_PIPELINES_ENDPOINT, value: {{ include "drillyard.kubeflowEndpoint" $ | quote }}}
            {{- if $.Values.kubeflow.multiUser }}
            - {name: KF_PIPELINES_SA_TOKEN_PATH, value: /var/run/secrets/kubeflow/pipelines/token}
            - {name: DRILLYARD_KUBEFLOW_NAMESPACE, value: {{ quote $.Release.Namespace }}}
            {{- end }}
            {{- /* Large files of a recipe travel through the store. The hook gets none of the Secret's other keys. */}}
            {{- with $secret := include "drillyard.stepsSecret" $ }}
            {{- range list "AWS_ACCESS_KEY_ID" "AWS_SECRET_ACCESS_KEY" }}
            - {name: {{ . }}, valueFrom: {secretKeyRef: {name: {{ quote $secret }}, key: {{ . }}, optional: true}}}
            {{- end }}
            {{- end }}
{{- end }}
