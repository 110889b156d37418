# Two relays for one destination. docs/deploy.md shows how to make the Secret.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: outbox-relay
  labels: {app.kubernetes.io/name: outbox-relay}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: outbox-relay}
  template:
    metadata:
      labels: {app.kubernetes.io/name: outbox-relay}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # Keep this above RELAY_SHUTDOWN_TIMEOUT.
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: relay
          # Build it from the Dockerfile, and name your registry here.
          image: outbox-relay:local
          args: [run]
          env:
            - {name: RELAY_SINK, value: rabbitmq}
            - {name: RELAY_HTTP_ADDR, value: ":9464"}
            - {name: RELAY_LOG_FORMAT, value: json}
            # Files, so that new connections use a rotated password.
            - {name: RELAY_DATABASE_URL_FILE, value: /run/secrets/relay/database-url}
            - {name: RELAY_RABBITMQ_URL_FILE, value: /run/secrets/relay/rabbitmq-url}
            - {name: RELAY_ADMIN_TOKEN_FILE, value: /run/secrets/relay/admin-token}
            # The dashboard answers to addresses, localhost and these names. Add your ingress's.
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: RELAY_ADMIN_HOSTS
              value: outbox-relay,outbox-relay.$(NAMESPACE),outbox-relay.$(NAMESPACE).svc,outbox-relay.$(NAMESPACE).svc.cluster.local
          ports:
            - {name: http, containerPort: 9464}
          # This holds back a rollout whose relays cannot send.
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          # This fails only when a restart would help, and never in an outage.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: secrets, mountPath: /run/secrets/relay, readOnly: true}
      volumes:
        - name: secrets
          secret: {secretName: outbox-relay}
---
apiVersion: v1
kind: Service
metadata:
  name: outbox-relay
  labels: {app.kubernetes.io/name: outbox-relay}
spec:
  selector: {app.kubernetes.io/name: outbox-relay}
  # In an outage no relay is ready, and that is when the dashboard is needed.
  publishNotReadyAddresses: true
  sessionAffinity: ClientIP
  ports:
    - {name: http, port: 9464, targetPort: http}
