apiVersion: apps/v1
kind: Deployment
metadata:
  name: lucebox-haproxy
spec:
  replicas: 1 # A second would not know where the first has put each conversation.
  selector:
    matchLabels: { app: lucebox-haproxy }
  template:
    metadata:
      labels: { app: lucebox-haproxy }
    spec:
      terminationGracePeriodSeconds: 625
      automountServiceAccountToken: false
      containers:
        - name: haproxy
          image: docker.io/library/haproxy:2.6
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: { fieldPath: metadata.namespace }
            - name: LISTEN
              value: ":8080"
            - name: REPLICAS_DNS # HAProxy uses no search domains.
              value: lucebox-replicas.$(NAMESPACE).svc.cluster.local:8080
          ports:
            - { name: http, containerPort: 8080 }
          volumeMounts:
            - { name: config, mountPath: /usr/local/etc/haproxy }
          readinessProbe:
            tcpSocket: { port: http }
          lifecycle:
            preStop:
              exec: { command: [sleep, "10"] } # The Service drops the pod meanwhile.
      volumes:
        - name: config
          configMap: { name: lucebox-haproxy }
---
apiVersion: v1
kind: Service
metadata:
  name: lucebox-haproxy
spec:
  selector: { app: lucebox-haproxy }
  ports:
    - { name: http, port: 8080, targetPort: http }
