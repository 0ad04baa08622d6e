apiVersion: apps/v1
kind: Deployment
metadata:
  name: lucebox-smg
spec:
  replicas: 1 # A second would not know where the first has put each conversation.
  selector:
    matchLabels: { app: lucebox-smg }
  template:
    metadata:
      labels: { app: lucebox-smg }
    spec:
      terminationGracePeriodSeconds: 625
      automountServiceAccountToken: false
      containers:
        - name: smg
          image: smg:1.13.0
          args:
            - --worker-urls
            - http://lucebox-0.lucebox-replicas:8080
            - http://lucebox-1.lucebox-replicas:8080
            - http://lucebox-2.lucebox-replicas:8080
          env:
            - name: LUCEBOX_API_KEY
              valueFrom:
                secretKeyRef: { name: lucebox, key: LUCEBOX_API_KEY }
          ports:
            - { name: http, containerPort: 8080 }
          readinessProbe:
            httpGet: { path: /readiness, port: http }
          livenessProbe:
            httpGet: { path: /liveness, port: http }
            failureThreshold: 6
          lifecycle:
            preStop:
              exec: { command: [sleep, "10"] } # The Service drops the pod meanwhile.
---
apiVersion: v1
kind: Service
metadata:
  name: lucebox-smg
spec:
  selector: { app: lucebox-smg }
  ports:
    - { name: http, port: 8080, targetPort: http }
