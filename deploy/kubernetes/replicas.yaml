apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: lucebox
spec:
  replicas: 3
  serviceName: lucebox-replicas
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app: lucebox }
  template:
    metadata:
      labels: { app: lucebox }
    spec:
      terminationGracePeriodSeconds: 625 # See replica.env.
      enableServiceLinks: false # A Service named lucebox would set LUCEBOX_PORT to a URL.
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
      containers:
        - name: lucebox
          image: lucebox:cuda
          envFrom:
            - configMapRef: { name: lucebox }
            - secretRef: { name: lucebox } # LUCEBOX_API_KEY, and HF_TOKEN if the model needs it
          ports:
            - { name: http, containerPort: 8080 }
          resources:
            limits: { nvidia.com/gpu: "1" }
          volumeMounts:
            - { name: models, mountPath: /models }
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            timeoutSeconds: 10
          # This passes during a download of any length, so there is no startup probe.
          livenessProbe:
            httpGet: { path: /health/live, port: http }
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
  # Each replica has a volume of its own, as NFS cannot lock the folder of a shared download.
  volumeClaimTemplates:
    - metadata:
        name: models
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 100Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: lucebox-replicas
spec:
  clusterIP: None # The name resolves to every replica that is ready.
  selector: { app: lucebox }
  ports:
    - { name: http, port: 8080, targetPort: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: lucebox
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: lucebox }
