# Stateless Warmslots that find the nodes, and send each conversation to the one that holds it.
apiVersion: v1
kind: ConfigMap
metadata: {name: warmslot-front}
data:
  warmslot.yaml: |
    api_keys: ["${CLIENT_KEY}"]
    cache: {disk: 0}
    models:
      chat:
        kubernetes: {service: warmslot-node, port: http}
        api_key: ${NODE_KEY}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: warmslot-front}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: warmslot-front}
rules:
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: warmslot-front}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: warmslot-front}
subjects:
  - {kind: ServiceAccount, name: warmslot-front}
---
apiVersion: v1
kind: Service
metadata: {name: warmslot}
spec:
  selector: {app.kubernetes.io/name: warmslot, app.kubernetes.io/component: front}
  ports:
    - {name: http, port: 8080}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: warmslot-front}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: warmslot, app.kubernetes.io/component: front}
  template:
    metadata:
      labels: {app.kubernetes.io/name: warmslot, app.kubernetes.io/component: front}
    spec:
      serviceAccountName: warmslot-front
      terminationGracePeriodSeconds: 120
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
      containers:
        - name: warmslot
          image: warmslot
          args: [--config, /etc/warmslot/warmslot.yaml]
          envFrom:
            - secretRef: {name: warmslot-keys}
          ports:
            - {name: http, containerPort: 8080}
          # Warmslot replaces a hung server itself, so there is no liveness probe.
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
          resources:
            requests: {cpu: 250m, memory: 256Mi}
          volumeMounts:
            - {name: config, mountPath: /etc/warmslot}
      volumes:
        - name: config
          configMap: {name: warmslot-front}
