{{- if .Values.trial.enabled }}
{{ include "drillyard.trialServer" (dict "root" . "component" "postgres" "port" 5432 "user" 999) }}
            - {name: tmp, mountPath: /var/run/postgresql, subPath: sockets}
          env:
            {{- /* Below the volume's root, which may hold lost+found and belongs to root. */}}
            - {name: PGDATA, value: /data/postgres}
            - {name: POSTGRES_USER, value: mlflow}
            - name: POSTGRES_PASSWORD
              valueFrom: {secretKeyRef: {name: {{ include "drillyard.mlflowSecret" . }}, key: PGPASSWORD}}
---
{{ include "drillyard.trialServer" (dict "root" . "component" "s3" "port" 8333 "user" 1000) }}
          command:
            - weed
            - server
            - -dir=/data
            {{- /* Its other parts ask for no password, so only S3 listens beyond the pod. */}}
            - -ip=127.0.0.1
            - -s3
            - -s3.ip.bind=0.0.0.0
            - -s3.port=8333
            - -s3.port.iceberg=0
            - -master.volumeSizeLimitMB=1024
            - -volume.max=0
          env:
            {{- range list "AWS_ACCESS_KEY_ID" "AWS_SECRET_ACCESS_KEY" }}
            - {{ include "drillyard.fromSecret" (list (include "drillyard.stepsSecret" $) .) }}
            {{- end }}
          {{- /* The pod is not ready until this has ended, so no client finds the bucket missing. */}}
          lifecycle:
            postStart:
              exec:
                command:
                  - sh
                  - -c
                  - |
                    ask() { echo "$1" | weed shell -master=127.0.0.1:9333; }
                    until ask s3.bucket.list | grep -q drillyard; do
                      ask "s3.bucket.create -name drillyard" || sleep 1
                    done
{{- end }}
