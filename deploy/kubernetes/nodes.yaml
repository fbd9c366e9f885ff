# One Warmslot on each GPU machine. Each has a volume of its own, and they share snapshots through a bucket.
apiVersion: v1
kind: ConfigMap
metadata: {name: warmslot-node}
data:
  warmslot.yaml: |
    api_keys: ["${NODE_KEY}"]
    cache:
      memory: 8GB
      shared: ${CACHE_BUCKET}
      shared_secret: ${CACHE_SECRET}
      shared_size: 1TB
    models:
      chat:
        model: hf:Qwen/Qwen3-8B-GGUF:Q4_K_M
        slots: 4
        context: 16384
---
apiVersion: v1
kind: Service
metadata: {name: warmslot-node}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: warmslot, app.kubernetes.io/component: node}
  ports:
    - {name: http, port: 8080}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: warmslot-node}
spec:
  serviceName: warmslot-node
  replicas: 3
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: warmslot, app.kubernetes.io/component: node}
  template:
    metadata:
      labels: {app.kubernetes.io/name: warmslot, app.kubernetes.io/component: node}
    spec:
      automountServiceAccountToken: false
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app.kubernetes.io/name: warmslot, app.kubernetes.io/component: node}
      terminationGracePeriodSeconds: 120
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
      containers:
        - name: warmslot
          image: warmslot:cuda
          args: [--config, /etc/warmslot/warmslot.yaml]
          envFrom:
            - secretRef: {name: warmslot-keys}
            - secretRef: {name: warmslot-cache}
          ports:
            - {name: http, containerPort: 8080}
          # Warmslot replaces a hung server itself, so there is no liveness probe.
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
          resources:
            requests: {memory: 16Gi}
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: config, mountPath: /etc/warmslot}
            - {name: data, mountPath: /data}
            - {name: snapshots, mountPath: /dev/shm}
      volumes:
        - name: config
          configMap: {name: warmslot-node}
        - name: snapshots
          emptyDir: {medium: Memory, sizeLimit: 9Gi}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
