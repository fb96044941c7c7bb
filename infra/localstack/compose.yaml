services:
  localstack:
    image: localstack/localstack:4.14.0
    ports: ["127.0.0.1:4566:4566"]
    environment:
      SERVICES: s3,sqs,secretsmanager
      SQS_ENDPOINT_STRATEGY: path
      LOCALSTACK_HOST: localhost:4566
      DISABLE_EVENTS: "1"
      # Images from March 2026 or later require a token.
      LOCALSTACK_AUTH_TOKEN:
