# The real servers that tests start. `make servers` installs them into .servers.
channels: [conda-forge]
dependencies:
  [etcd, kubernetes-client, kubernetes-helm, kubernetes-server, llama.cpp=*=cpu*, minio-server, postgresql, seaweedfs=4.18]
