AWSTemplateFormatVersion: "2010-09-09"
Transform: AWS::Serverless-2016-10-31
Description: Jobspine, the back end of an asynchronous LLM API

Parameters:
  WorkerContainers:
    Type: Number
    Default: 2
    MinValue: 2
    MaxValue: 1000
    Description: Maximum concurrent worker containers
  JobsPerWorker:
    Type: Number
    Default: 200
    MinValue: 1
    MaxValue: 800
    Description: Job slots per worker container; an eighth more are reserved for tenants with few running jobs, and large jobs also wait for memory
  Locus:
    Type: String
    Default: default
    AllowedPattern: "[a-z0-9-]{1,32}"
    Description: Key prefix of new S3 objects
  Architecture:
    Type: String
    Default: x86_64
    AllowedValues: [x86_64, arm64]
    Description: Must match the value passed to `sam build`, which is x86_64 without --parameter-overrides
  AlarmEmail:
    Type: String
    Default: ""
    Description: Email address that receives alarms; may be empty
  Environment:
    Type: String
    Default: production
    Description: Environment name that a backfill's only_in list is matched against
  ApiRateLimit:
    Type: Number
    Default: 1000
    MinValue: 1
    Description: Maximum requests per second for the whole API
  ExportSeconds:
    Type: Number
    Default: 900
    MinValue: 2
    MaxValue: 900
    Description: Seconds that one invocation works on an export before the export continues in a new invocation
  ReadableTables:
    Type: String
    Default: ""
    Description: Comma-separated ARNs of your own DynamoDB tables and indexes that exports can read, listing the table of each index too; may be empty
  WritableTables:
    Type: String
    Default: ""
    Description: Comma-separated ARNs of your own DynamoDB tables that backfills and purges can modify; may be empty

Conditions:
  HasTwoWorkers: !Equals [!Ref WorkerContainers, "2"]
  HasAlarmEmail: !Not [!Equals [!Ref AlarmEmail, ""]]
  HasReadableTables: !Not [!Equals [!Ref ReadableTables, ""]]
  HasWritableTables: !Not [!Equals [!Ref WritableTables, ""]]

Globals:
  Function:
    Runtime: provided.al2023
    Handler: bootstrap
    Architectures: [!Ref Architecture]
    Environment:
      Variables:
        JOBSPINE_STACK: !Ref AWS::StackName
        JOBSPINE_TABLE_PREFIX: !Sub ${AWS::StackName}-
        JOBSPINE_BUCKET: !Ref Bucket
        JOBSPINE_QUEUE_URL_PREFIX: !Sub https://sqs.${AWS::Region}.${AWS::URLSuffix}/${AWS::AccountId}/${AWS::StackName}-
        JOBSPINE_SECRET_PREFIX: !Sub jobspine/${AWS::StackName}/
        JOBSPINE_LOCUS: !Ref Locus
        JOBSPINE_ENVIRONMENT: !Ref Environment

Resources:
  # The embedded stack also creates its tables and queues from these definitions.
  JobsTable:
    Type: AWS::DynamoDB::Table
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      TableName: !Sub ${AWS::StackName}-jobs
      BillingMode: PAY_PER_REQUEST
      PointInTimeRecoverySpecification: {PointInTimeRecoveryEnabled: true}
      KeySchema: [{AttributeName: job_id, KeyType: HASH}]
      AttributeDefinitions:
        - {AttributeName: job_id, AttributeType: S}
        - {AttributeName: due_shard, AttributeType: S}
        - {AttributeName: due_key, AttributeType: S}
        - {AttributeName: tenant_shard, AttributeType: S}
        - {AttributeName: sort_key, AttributeType: S}
        - {AttributeName: time_shard, AttributeType: S}
        - {AttributeName: open_shard, AttributeType: S}
        - {AttributeName: failed_shard, AttributeType: S}
      GlobalSecondaryIndexes:
        - IndexName: due
          KeySchema: [{AttributeName: due_shard, KeyType: HASH}, {AttributeName: due_key, KeyType: RANGE}]
          Projection: {ProjectionType: INCLUDE, NonKeyAttributes: [payload_ref]}
        - IndexName: by_tenant
          KeySchema: [{AttributeName: tenant_shard, KeyType: HASH}, {AttributeName: sort_key, KeyType: RANGE}]
          Projection: {ProjectionType: KEYS_ONLY}
        - IndexName: by_time
          KeySchema: [{AttributeName: time_shard, KeyType: HASH}, {AttributeName: sort_key, KeyType: RANGE}]
          Projection: {ProjectionType: KEYS_ONLY}
        - IndexName: open
          KeySchema: [{AttributeName: open_shard, KeyType: HASH}, {AttributeName: sort_key, KeyType: RANGE}]
          Projection: {ProjectionType: KEYS_ONLY}
        - IndexName: failed
          KeySchema: [{AttributeName: failed_shard, KeyType: HASH}, {AttributeName: sort_key, KeyType: RANGE}]
          Projection: {ProjectionType: KEYS_ONLY}

  StepsTable:
    Type: AWS::DynamoDB::Table
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      TableName: !Sub ${AWS::StackName}-steps
      BillingMode: PAY_PER_REQUEST
      PointInTimeRecoverySpecification: {PointInTimeRecoveryEnabled: true}
      KeySchema: [{AttributeName: job_id, KeyType: HASH}, {AttributeName: sk, KeyType: RANGE}]
      AttributeDefinitions:
        - {AttributeName: job_id, AttributeType: S}
        - {AttributeName: sk, AttributeType: S}

  LedgerTable:
    Type: AWS::DynamoDB::Table
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      TableName: !Sub ${AWS::StackName}-cognitive_cost
      BillingMode: PAY_PER_REQUEST
      PointInTimeRecoverySpecification: {PointInTimeRecoveryEnabled: true}
      KeySchema: [{AttributeName: job_id, KeyType: HASH}, {AttributeName: seq, KeyType: RANGE}]
      AttributeDefinitions:
        - {AttributeName: job_id, AttributeType: S}
        - {AttributeName: seq, AttributeType: "N"}

  ControlTable:
    Type: AWS::DynamoDB::Table
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      TableName: !Sub ${AWS::StackName}-control
      BillingMode: PAY_PER_REQUEST
      PointInTimeRecoverySpecification: {PointInTimeRecoveryEnabled: true}
      KeySchema: [{AttributeName: pk, KeyType: HASH}, {AttributeName: sk, KeyType: RANGE}]
      AttributeDefinitions:
        - {AttributeName: pk, AttributeType: S}
        - {AttributeName: sk, AttributeType: S}

  WebhooksTable:
    Type: AWS::DynamoDB::Table
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      TableName: !Sub ${AWS::StackName}-webhooks
      BillingMode: PAY_PER_REQUEST
      PointInTimeRecoverySpecification: {PointInTimeRecoveryEnabled: true}
      TimeToLiveSpecification: {AttributeName: expires_at, Enabled: true}
      KeySchema: [{AttributeName: pk, KeyType: HASH}, {AttributeName: sk, KeyType: RANGE}]
      AttributeDefinitions:
        - {AttributeName: pk, AttributeType: S}
        - {AttributeName: sk, AttributeType: S}
        - {AttributeName: due_shard, AttributeType: S}
        - {AttributeName: due_key, AttributeType: S}
      GlobalSecondaryIndexes:
        - IndexName: due
          KeySchema: [{AttributeName: due_shard, KeyType: HASH}, {AttributeName: due_key, KeyType: RANGE}]
          Projection: {ProjectionType: KEYS_ONLY}

  AttemptsTable:
    Type: AWS::DynamoDB::Table
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      TableName: !Sub ${AWS::StackName}-webhook_attempts
      BillingMode: PAY_PER_REQUEST
      PointInTimeRecoverySpecification: {PointInTimeRecoveryEnabled: true}
      TimeToLiveSpecification: {AttributeName: expires_at, Enabled: true}
      KeySchema: [{AttributeName: pk, KeyType: HASH}, {AttributeName: sk, KeyType: RANGE}]
      AttributeDefinitions:
        - {AttributeName: pk, AttributeType: S}
        - {AttributeName: sk, AttributeType: S}
        - {AttributeName: endpoint_shard, AttributeType: S}
      GlobalSecondaryIndexes:
        - IndexName: by_endpoint
          KeySchema: [{AttributeName: endpoint_shard, KeyType: HASH}, {AttributeName: sk, KeyType: RANGE}]
          Projection: {ProjectionType: ALL}

  OpsTable:
    Type: AWS::DynamoDB::Table
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      TableName: !Sub ${AWS::StackName}-ops
      BillingMode: PAY_PER_REQUEST
      PointInTimeRecoverySpecification: {PointInTimeRecoveryEnabled: true}
      TimeToLiveSpecification: {AttributeName: expires_at, Enabled: true}
      KeySchema: [{AttributeName: pk, KeyType: HASH}, {AttributeName: sk, KeyType: RANGE}]
      AttributeDefinitions:
        - {AttributeName: pk, AttributeType: S}
        - {AttributeName: sk, AttributeType: S}

  AuditTable:
    Type: AWS::DynamoDB::Table
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      TableName: !Sub ${AWS::StackName}-audit_log
      BillingMode: PAY_PER_REQUEST
      PointInTimeRecoverySpecification: {PointInTimeRecoveryEnabled: true}
      KeySchema: [{AttributeName: pk, KeyType: HASH}, {AttributeName: sk, KeyType: RANGE}]
      AttributeDefinitions:
        - {AttributeName: pk, AttributeType: S}
        - {AttributeName: sk, AttributeType: S}

  Bucket:
    Type: AWS::S3::Bucket
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      BucketEncryption:
        ServerSideEncryptionConfiguration:
          - ServerSideEncryptionByDefault: {SSEAlgorithm: AES256}
      OwnershipControls:
        Rules: [{ObjectOwnership: BucketOwnerEnforced}]
      PublicAccessBlockConfiguration:
        BlockPublicAcls: true
        BlockPublicPolicy: true
        IgnorePublicAcls: true
        RestrictPublicBuckets: true

  BucketPolicy:
    Type: AWS::S3::BucketPolicy
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      Bucket: !Ref Bucket
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Sid: TlsOnly
            Effect: Deny
            Principal: "*"
            Action: s3:*
            Resource: [!GetAtt Bucket.Arn, !Sub "${Bucket.Arn}/*"]
            Condition:
              Bool: {aws:SecureTransport: "false"}
          - Sid: WriteOnce
            Effect: Deny
            Principal: "*"
            Action: s3:PutObject
            Resource: !Sub ${Bucket.Arn}/*
            Condition:
              "Null": {s3:if-none-match: "true"}
              Bool: {s3:ObjectCreationOperation: "true"}
          - Sid: HistoryStays
            Effect: Deny
            Principal: "*"
            Action: [s3:DeleteObject, s3:DeleteObjectVersion]
            Resource:
              - !Sub ${Bucket.Arn}/*/payloads/job_????????????????????????????????.json
              - !Sub ${Bucket.Arn}/*/envelopes/job_????????????????????????????????.json
              - !Sub ${Bucket.Arn}/*/diagnostics/job_????????????????????????????????/failure-*

  # Roles grant `SendMessage*` and `DeleteMessage*` because MiniStack, unlike AWS, has separate batch actions.
  # VisibilityTimeout only slightly exceeds one invocation: lease expiry recovers a crashed worker's jobs.
  JobsQueue:
    Type: AWS::SQS::Queue
    Properties:
      QueueName: !Sub ${AWS::StackName}-jobs
      SqsManagedSseEnabled: true
      VisibilityTimeout: 960
      MessageRetentionPeriod: 1209600
      RedrivePolicy: {deadLetterTargetArn: !GetAtt JobsDeadLetters.Arn, maxReceiveCount: 5}

  JobsDeadLetters:
    Type: AWS::SQS::Queue
    Properties:
      QueueName: !Sub ${AWS::StackName}-jobs-dead
      SqsManagedSseEnabled: true
      MessageRetentionPeriod: 1209600

  ExportsQueue:
    Type: AWS::SQS::Queue
    Properties:
      QueueName: !Sub ${AWS::StackName}-exports
      SqsManagedSseEnabled: true
      VisibilityTimeout: 960
      MessageRetentionPeriod: 1209600
      RedrivePolicy: {deadLetterTargetArn: !GetAtt ExportsDeadLetters.Arn, maxReceiveCount: 5}

  ExportsDeadLetters:
    Type: AWS::SQS::Queue
    Properties:
      QueueName: !Sub ${AWS::StackName}-exports-dead
      SqsManagedSseEnabled: true
      MessageRetentionPeriod: 1209600

  WebhooksQueue:
    Type: AWS::SQS::Queue
    Properties:
      QueueName: !Sub ${AWS::StackName}-webhooks
      SqsManagedSseEnabled: true
      VisibilityTimeout: 960
      MessageRetentionPeriod: 1209600
      RedrivePolicy: {deadLetterTargetArn: !GetAtt WebhooksDeadLetters.Arn, maxReceiveCount: 5}

  WebhooksDeadLetters:
    Type: AWS::SQS::Queue
    Properties:
      QueueName: !Sub ${AWS::StackName}-webhooks-dead
      SqsManagedSseEnabled: true
      MessageRetentionPeriod: 1209600

  # Roles match these secrets by ARN pattern. The six `?` match the suffix that Secrets Manager appends.
  SigningSecret:
    Type: AWS::SecretsManager::Secret
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      Name: !Sub jobspine/${AWS::StackName}/signing
      Description: The seed of the key that signs envelopes
      GenerateSecretString:
        PasswordLength: 64
        ExcludePunctuation: true

  DataSecret:
    Type: AWS::SecretsManager::Secret
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      Name: !Sub jobspine/${AWS::StackName}/data
      Description: Encrypts stored secrets and headers. Never change it.
      GenerateSecretString:
        PasswordLength: 64
        ExcludePunctuation: true

  AdminSecret:
    Type: AWS::SecretsManager::Secret
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      Name: !Sub jobspine/${AWS::StackName}/admin
      Description: What `jobspine login` reads
      GenerateSecretString:
        PasswordLength: 64
        ExcludePunctuation: true
        GenerateStringKey: key
        SecretStringTemplate: !Sub '{"url": "${Api.ApiEndpoint}"}'

  # `sam local start-api` finds the routes only if this resource is declared before the first function.
  Api:
    Type: AWS::ApiGatewayV2::Api
    Properties:
      Name: !Ref AWS::StackName
      ProtocolType: HTTP

  GateFunction:
    Type: AWS::Serverless::Function
    Metadata:
      BuildMethod: rust-cargolambda
      BuildProperties: {Binary: jobspine-gate}
    Properties:
      CodeUri: functions/gate
      MemorySize: 512
      Timeout: 29
      LoggingConfig: {LogGroup: !Ref GateLogs}
      Policies:
        - Statement:
            - Effect: Allow
              Action: [dynamodb:GetItem, dynamodb:BatchGetItem, dynamodb:PutItem, dynamodb:UpdateItem]
              Resource: !GetAtt JobsTable.Arn
            - Effect: Allow
              Action: [dynamodb:Query]
              Resource:
                - !Sub ${JobsTable.Arn}/index/by_tenant
                - !Sub ${JobsTable.Arn}/index/open
                - !Sub ${AttemptsTable.Arn}/index/by_endpoint
            - Effect: Allow
              Action: [dynamodb:GetItem, dynamodb:Query]
              Resource: !GetAtt ControlTable.Arn
            - Effect: Allow
              Action: [dynamodb:GetItem, dynamodb:BatchGetItem]
              Resource: !GetAtt OpsTable.Arn
            - Effect: Allow
              Action: [dynamodb:UpdateItem]
              Resource: !GetAtt OpsTable.Arn
              Condition:
                ForAllValues:StringLike: {"dynamodb:LeadingKeys": ["rate#*", "rejects#*", "signed#*"]}
            - Effect: Allow
              Action: [dynamodb:GetItem, dynamodb:Query, dynamodb:PutItem, dynamodb:UpdateItem, dynamodb:DeleteItem]
              Resource: !GetAtt WebhooksTable.Arn
            - Effect: Allow
              Action: [s3:PutObject]
              Resource: !Sub ${Bucket.Arn}/*/payloads/job_*.json
            - Effect: Allow
              Action: [s3:GetObject]
              Resource:
                - !Sub ${Bucket.Arn}/*/payloads/job_*.json
                - !Sub ${Bucket.Arn}/*/envelopes/job_*.json
                - !Sub ${Bucket.Arn}/*/exports/*/part-*
            - Effect: Allow
              Action: ["sqs:SendMessage*"]
              Resource:
                - !GetAtt JobsQueue.Arn
                - !GetAtt ExportsQueue.Arn
                - !GetAtt WebhooksQueue.Arn
            - Effect: Allow
              Action: [secretsmanager:GetSecretValue]
              Resource: !Sub arn:${AWS::Partition}:secretsmanager:${AWS::Region}:${AWS::AccountId}:secret:jobspine/${AWS::StackName}/data-??????

  GateLogs:
    Type: AWS::Logs::LogGroup
    Properties: {RetentionInDays: 90}

  WorkerFunction:
    Type: AWS::Serverless::Function
    Metadata:
      BuildMethod: rust-cargolambda
      BuildProperties: {Binary: jobspine-worker}
    Properties:
      CodeUri: functions/worker
      MemorySize: 256
      Timeout: 900
      LoggingConfig: {LogGroup: !Ref WorkerLogs}
      # The worker resumes a job by sending a message to its own queue. The engine fails a job after 10,000 claims.
      RecursiveLoop: Allow
      Environment:
        Variables: {JOBSPINE_JOBS_PER_WORKER: !Ref JobsPerWorker}
      Policies:
        - Statement:
            - Effect: Allow
              Action: [dynamodb:GetItem, dynamodb:BatchGetItem, dynamodb:UpdateItem]
              Resource: !GetAtt JobsTable.Arn
            - Effect: Allow
              Action: [dynamodb:Query]
              Resource:
                - !Sub ${JobsTable.Arn}/index/due
                - !Sub ${JobsTable.Arn}/index/by_time
            - Effect: Allow
              Action: [dynamodb:Query, dynamodb:PutItem]
              Resource:
                - !GetAtt StepsTable.Arn
                - !GetAtt LedgerTable.Arn
                - !GetAtt WebhooksTable.Arn
            # Tells whether a cached list of a tenant's subscriptions is still valid.
            - Effect: Allow
              Action: [dynamodb:GetItem]
              Resource: !GetAtt WebhooksTable.Arn
              Condition:
                ForAllValues:StringEquals: {"dynamodb:LeadingKeys": ["subscription-change"]}
            - Effect: Allow
              Action: [dynamodb:GetItem, dynamodb:Query]
              Resource: !GetAtt ControlTable.Arn
            - Effect: Allow
              Action: [dynamodb:GetItem, dynamodb:BatchGetItem, dynamodb:PutItem, dynamodb:UpdateItem]
              Resource: !GetAtt OpsTable.Arn
            - Effect: Allow
              Action: [s3:GetObject]
              Resource:
                - !Sub ${Bucket.Arn}/*/payloads/job_*.json
                - !Sub ${Bucket.Arn}/*/envelopes/job_*.json
                - !Sub ${Bucket.Arn}/*/steps/*
            - Effect: Allow
              Action: [s3:PutObject]
              Resource:
                - !Sub ${Bucket.Arn}/*/envelopes/job_*.json
                - !Sub ${Bucket.Arn}/*/steps/*
                - !Sub ${Bucket.Arn}/*/diagnostics/*
            # Without s3:ListBucket, S3 returns 403 instead of 404 for a missing object.
            - Effect: Allow
              Action: [s3:ListBucket]
              Resource: !GetAtt Bucket.Arn
            - Effect: Allow
              Action: ["sqs:SendMessage*", sqs:ReceiveMessage, "sqs:DeleteMessage*", sqs:GetQueueAttributes]
              Resource: !GetAtt JobsQueue.Arn
            - Effect: Allow
              Action: ["sqs:SendMessage*"]
              Resource: !GetAtt WebhooksQueue.Arn
            - Effect: Allow
              Action: [secretsmanager:GetSecretValue]
              Resource:
                - !Sub arn:${AWS::Partition}:secretsmanager:${AWS::Region}:${AWS::AccountId}:secret:jobspine/${AWS::StackName}/signing-??????
                - !Sub arn:${AWS::Partition}:secretsmanager:${AWS::Region}:${AWS::AccountId}:secret:jobspine/${AWS::StackName}/provider/*
            - Effect: Allow
              Action: [bedrock:InvokeModel]
              Resource:
                - !Sub arn:${AWS::Partition}:bedrock:*::foundation-model/*
                - !Sub arn:${AWS::Partition}:bedrock:*:${AWS::AccountId}:*

  WorkerLogs:
    Type: AWS::Logs::LogGroup
    Properties: {RetentionInDays: 90}

  WorkerTrigger:
    Type: AWS::Lambda::EventSourceMapping
    Properties:
      FunctionName: !Ref WorkerFunction
      EventSourceArn: !GetAtt JobsQueue.Arn
      BatchSize: 10
      FunctionResponseTypes: [ReportBatchItemFailures]
      # The default is a literal because MiniStack passes a parameter as a string, and then never polls the queue.
      ScalingConfig: {MaximumConcurrency: !If [HasTwoWorkers, 2, !Ref WorkerContainers]}

  ExportFunction:
    Type: AWS::Serverless::Function
    Metadata:
      BuildMethod: rust-cargolambda
      BuildProperties: {Binary: jobspine-export}
    Properties:
      CodeUri: functions/export
      MemorySize: 512
      Timeout: 900
      LoggingConfig: {LogGroup: !Ref ExportLogs}
      RecursiveLoop: Allow
      Environment:
        Variables: {JOBSPINE_INVOCATION_SECONDS: !Ref ExportSeconds}
      Policies:
        - Statement:
            - Effect: Allow
              Action: [dynamodb:GetItem, dynamodb:BatchGetItem, dynamodb:UpdateItem]
              Resource: !GetAtt JobsTable.Arn
            - Effect: Allow
              Action: [dynamodb:Query]
              Resource:
                - !Sub ${JobsTable.Arn}/index/due
                - !Sub ${JobsTable.Arn}/index/by_tenant
                - !Sub ${JobsTable.Arn}/index/by_time
                - !GetAtt LedgerTable.Arn
                - !GetAtt AttemptsTable.Arn
                - !GetAtt AuditTable.Arn
            - Effect: Allow
              Action: [dynamodb:GetItem, dynamodb:Query, dynamodb:PutItem]
              Resource: !GetAtt StepsTable.Arn
            - Effect: Allow
              Action: [dynamodb:Query, dynamodb:PutItem]
              Resource: !GetAtt WebhooksTable.Arn
            # Tells whether a cached list of a tenant's subscriptions is still valid.
            - Effect: Allow
              Action: [dynamodb:GetItem]
              Resource: !GetAtt WebhooksTable.Arn
              Condition:
                ForAllValues:StringEquals: {"dynamodb:LeadingKeys": ["subscription-change"]}
            - Effect: Allow
              Action: [dynamodb:GetItem, dynamodb:Query]
              Resource: !GetAtt ControlTable.Arn
            - Effect: Allow
              Action: [dynamodb:Query, dynamodb:PutItem, dynamodb:UpdateItem]
              Resource: !GetAtt OpsTable.Arn
            # The lease that lets one container run a repeatedly crashing job alone.
            - Effect: Allow
              Action: [dynamodb:GetItem]
              Resource: !GetAtt OpsTable.Arn
              Condition:
                ForAllValues:StringEquals: {"dynamodb:LeadingKeys": [isolation]}
            - Effect: Allow
              Action: [dynamodb:DeleteItem]
              Resource: !GetAtt OpsTable.Arn
              Condition:
                ForAllValues:StringLike: {"dynamodb:LeadingKeys": ["exports#*"]}
            - Effect: Allow
              Action: [s3:GetObject]
              Resource:
                - !Sub ${Bucket.Arn}/*/payloads/job_*.json
                - !Sub ${Bucket.Arn}/*/envelopes/job_*.json
                - !Sub ${Bucket.Arn}/*/steps/*
                - !Sub ${Bucket.Arn}/*/exports/*
            - Effect: Allow
              Action: [s3:PutObject]
              Resource:
                - !Sub ${Bucket.Arn}/*/envelopes/job_*.json
                - !Sub ${Bucket.Arn}/*/steps/*
                - !Sub ${Bucket.Arn}/*/diagnostics/*
                - !Sub ${Bucket.Arn}/*/exports/*
            - Effect: Allow
              Action: [s3:DeleteObject]
              Resource: !Sub ${Bucket.Arn}/*/exports/*/part-*
            # Without s3:ListBucket, S3 returns 403 instead of 404 for a missing object.
            - Effect: Allow
              Action: [s3:ListBucket]
              Resource: !GetAtt Bucket.Arn
            - Effect: Allow
              Action: ["sqs:SendMessage*", sqs:ReceiveMessage, "sqs:DeleteMessage*", sqs:GetQueueAttributes]
              Resource: !GetAtt ExportsQueue.Arn
            - Effect: Allow
              Action: ["sqs:SendMessage*"]
              Resource: !GetAtt WebhooksQueue.Arn
            - Effect: Allow
              Action: [secretsmanager:GetSecretValue]
              Resource:
                - !Sub arn:${AWS::Partition}:secretsmanager:${AWS::Region}:${AWS::AccountId}:secret:jobspine/${AWS::StackName}/signing-??????
                - !Sub arn:${AWS::Partition}:secretsmanager:${AWS::Region}:${AWS::AccountId}:secret:jobspine/${AWS::StackName}/data-??????
            - !If
              - HasReadableTables
              - Effect: Allow
                Action: [dynamodb:Query, dynamodb:Scan, dynamodb:DescribeTable]
                Resource: !Split [",", !Ref ReadableTables]
              - !Ref AWS::NoValue
            - !If
              - HasWritableTables
              - Effect: Allow
                Action: [dynamodb:Query, dynamodb:Scan, dynamodb:DescribeTable, dynamodb:GetItem, dynamodb:PutItem, dynamodb:UpdateItem, dynamodb:DeleteItem, dynamodb:BatchWriteItem]
                Resource: !Split [",", !Ref WritableTables]
              - !Ref AWS::NoValue
            # A wildcard in WritableTables must not allow changing or deleting the stack's own records.
            - Effect: Deny
              Action: [dynamodb:PutItem, dynamodb:UpdateItem, dynamodb:DeleteItem, dynamodb:BatchWriteItem]
              Resource:
                - !GetAtt LedgerTable.Arn
                - !GetAtt AttemptsTable.Arn
                - !GetAtt AuditTable.Arn
                - !GetAtt ControlTable.Arn
            - Effect: Deny
              Action: [dynamodb:DeleteItem, dynamodb:BatchWriteItem]
              Resource:
                - !GetAtt JobsTable.Arn
                - !GetAtt StepsTable.Arn
            - Effect: Deny
              Action: [dynamodb:PutItem]
              Resource: !GetAtt JobsTable.Arn

  ExportLogs:
    Type: AWS::Logs::LogGroup
    Properties: {RetentionInDays: 90}

  ExportTrigger:
    Type: AWS::Lambda::EventSourceMapping
    Properties:
      FunctionName: !Ref ExportFunction
      EventSourceArn: !GetAtt ExportsQueue.Arn
      BatchSize: 10
      FunctionResponseTypes: [ReportBatchItemFailures]
      ScalingConfig: {MaximumConcurrency: 2}

  WebhookFunction:
    Type: AWS::Serverless::Function
    Metadata:
      BuildMethod: rust-cargolambda
      BuildProperties: {Binary: jobspine-webhook}
    Properties:
      CodeUri: functions/webhook
      MemorySize: 256
      Timeout: 900
      LoggingConfig: {LogGroup: !Ref WebhookLogs}
      # Each retry sends a new SQS message to this function's queue. The retry schedule bounds the loop.
      RecursiveLoop: Allow
      Policies:
        - Statement:
            - Effect: Allow
              Action: [dynamodb:GetItem, dynamodb:PutItem, dynamodb:UpdateItem]
              Resource: !GetAtt WebhooksTable.Arn
            - Effect: Allow
              Action: [dynamodb:Query]
              Resource: !Sub ${WebhooksTable.Arn}/index/due
            - Effect: Allow
              Action: [dynamodb:PutItem]
              Resource: !GetAtt AttemptsTable.Arn
            - Effect: Allow
              Action: [dynamodb:GetItem]
              Resource: !GetAtt ControlTable.Arn
            - Effect: Allow
              Action: ["sqs:SendMessage*", sqs:ReceiveMessage, "sqs:DeleteMessage*", sqs:GetQueueAttributes]
              Resource: !GetAtt WebhooksQueue.Arn
            - Effect: Allow
              Action: [secretsmanager:GetSecretValue]
              Resource: !Sub arn:${AWS::Partition}:secretsmanager:${AWS::Region}:${AWS::AccountId}:secret:jobspine/${AWS::StackName}/data-??????

  WebhookLogs:
    Type: AWS::Logs::LogGroup
    Properties: {RetentionInDays: 90}

  WebhookTrigger:
    Type: AWS::Lambda::EventSourceMapping
    Properties:
      FunctionName: !Ref WebhookFunction
      EventSourceArn: !GetAtt WebhooksQueue.Arn
      BatchSize: 10
      FunctionResponseTypes: [ReportBatchItemFailures]
      ScalingConfig: {MaximumConcurrency: 2}

  SchedulerFunction:
    Type: AWS::Serverless::Function
    Metadata:
      BuildMethod: rust-cargolambda
      BuildProperties: {Binary: jobspine-scheduler}
    Properties:
      CodeUri: functions/scheduler
      MemorySize: 256
      Timeout: 55
      LoggingConfig: {LogGroup: !Ref SchedulerLogs}
      Events:
        EveryMinute:
          Type: Schedule
          Properties: {Schedule: rate(1 minute)}
      Policies:
        - Statement:
            - Effect: Allow
              Action: [dynamodb:GetItem, dynamodb:PutItem, dynamodb:UpdateItem]
              Resource: !GetAtt JobsTable.Arn
            - Effect: Allow
              Action: [dynamodb:Query]
              Resource:
                - !Sub ${JobsTable.Arn}/index/due
                - !Sub ${WebhooksTable.Arn}/index/due
            - Effect: Allow
              Action: [dynamodb:GetItem]
              Resource: !GetAtt ControlTable.Arn
            - Effect: Allow
              Action: [dynamodb:GetItem, dynamodb:PutItem]
              Resource: !GetAtt OpsTable.Arn
            - Effect: Allow
              Action: [s3:GetObject, s3:PutObject]
              Resource: !Sub ${Bucket.Arn}/*/payloads/job_*.json
            - Effect: Allow
              Action: ["sqs:SendMessage*", sqs:GetQueueAttributes]
              Resource:
                - !GetAtt JobsQueue.Arn
                - !GetAtt ExportsQueue.Arn
                - !GetAtt WebhooksQueue.Arn

  SchedulerLogs:
    Type: AWS::Logs::LogGroup
    Properties: {RetentionInDays: 90}

  AdminFunction:
    Type: AWS::Serverless::Function
    Metadata:
      BuildMethod: rust-cargolambda
      BuildProperties: {Binary: jobspine-admin}
    Properties:
      CodeUri: functions/admin
      MemorySize: 1024
      Timeout: 29
      LoggingConfig: {LogGroup: !Ref AdminLogs}
      Policies:
        - Statement:
            - Effect: Allow
              Action: [dynamodb:GetItem, dynamodb:BatchGetItem, dynamodb:PutItem, dynamodb:UpdateItem]
              Resource: !GetAtt JobsTable.Arn
            - Effect: Allow
              Action: [dynamodb:Query]
              Resource:
                - !Sub ${JobsTable.Arn}/index/*
                - !Sub ${AttemptsTable.Arn}/index/by_endpoint
                - !GetAtt StepsTable.Arn
                - !GetAtt LedgerTable.Arn
            - Effect: Allow
              Action: [dynamodb:GetItem, dynamodb:Query, dynamodb:PutItem, dynamodb:UpdateItem]
              Resource:
                - !GetAtt ControlTable.Arn
                - !GetAtt WebhooksTable.Arn
            - Effect: Allow
              Action: [dynamodb:DeleteItem]
              Resource: !GetAtt WebhooksTable.Arn
              Condition:
                ForAllValues:StringLike: {"dynamodb:LeadingKeys": ["endpoints#*"]}
            - Effect: Allow
              Action: [dynamodb:Query, dynamodb:PutItem]
              Resource: !GetAtt AuditTable.Arn
            - Effect: Allow
              Action: [dynamodb:GetItem, dynamodb:Query]
              Resource: !GetAtt OpsTable.Arn
            - Effect: Allow
              Action: [s3:GetObject]
              Resource: !Sub ${Bucket.Arn}/*
            - Effect: Allow
              Action: [s3:PutObject]
              Resource: !Sub ${Bucket.Arn}/*/payloads/job_*.json
            # Without s3:ListBucket, S3 returns 403 instead of 404 for a missing object.
            - Effect: Allow
              Action: [s3:ListBucket]
              Resource: !GetAtt Bucket.Arn
            - Effect: Allow
              Action: ["sqs:SendMessage*", sqs:GetQueueAttributes]
              Resource:
                - !GetAtt JobsQueue.Arn
                - !GetAtt ExportsQueue.Arn
                - !GetAtt WebhooksQueue.Arn
            - Effect: Allow
              Action: [sqs:GetQueueAttributes]
              Resource:
                - !GetAtt JobsDeadLetters.Arn
                - !GetAtt ExportsDeadLetters.Arn
                - !GetAtt WebhooksDeadLetters.Arn
            - Effect: Allow
              Action: [secretsmanager:GetSecretValue]
              Resource: !Sub arn:${AWS::Partition}:secretsmanager:${AWS::Region}:${AWS::AccountId}:secret:jobspine/${AWS::StackName}/data-??????
            - Effect: Allow
              Action: [secretsmanager:GetSecretValue, secretsmanager:PutSecretValue]
              Resource:
                - !Sub arn:${AWS::Partition}:secretsmanager:${AWS::Region}:${AWS::AccountId}:secret:jobspine/${AWS::StackName}/signing-??????
                - !Sub arn:${AWS::Partition}:secretsmanager:${AWS::Region}:${AWS::AccountId}:secret:jobspine/${AWS::StackName}/admin-??????
            - Effect: Allow
              Action: [secretsmanager:CreateSecret, secretsmanager:PutSecretValue, secretsmanager:DescribeSecret]
              Resource: !Sub arn:${AWS::Partition}:secretsmanager:${AWS::Region}:${AWS::AccountId}:secret:jobspine/${AWS::StackName}/provider/*

  AdminLogs:
    Type: AWS::Logs::LogGroup
    Properties: {RetentionInDays: 90}

  # Any stage other than $default would prefix every path with its name.
  ApiStage:
    Type: AWS::ApiGatewayV2::Stage
    Properties:
      ApiId: !Ref Api
      StageName: $default
      AutoDeploy: true
      DefaultRouteSettings:
        ThrottlingRateLimit: !Ref ApiRateLimit
        ThrottlingBurstLimit: !Ref ApiRateLimit

  GateIntegration:
    Type: AWS::ApiGatewayV2::Integration
    Properties:
      ApiId: !Ref Api
      IntegrationType: AWS_PROXY
      IntegrationUri: !GetAtt GateFunction.Arn
      PayloadFormatVersion: "2.0"

  GatePermission:
    Type: AWS::Lambda::Permission
    Properties:
      Action: lambda:InvokeFunction
      FunctionName: !Ref GateFunction
      Principal: apigateway.amazonaws.com
      SourceArn: !Sub arn:${AWS::Partition}:execute-api:${AWS::Region}:${AWS::AccountId}:${Api}/*

  TenantRoute:
    Type: AWS::ApiGatewayV2::Route
    Properties:
      ApiId: !Ref Api
      RouteKey: ANY /v1/{proxy+}
      Target: !Sub integrations/${GateIntegration}

  JwksRoute:
    Type: AWS::ApiGatewayV2::Route
    Properties:
      ApiId: !Ref Api
      RouteKey: GET /.well-known/jwks.json
      Target: !Sub integrations/${GateIntegration}

  OpenApiRoute:
    Type: AWS::ApiGatewayV2::Route
    Properties:
      ApiId: !Ref Api
      RouteKey: GET /openapi.json
      Target: !Sub integrations/${GateIntegration}

  AdminIntegration:
    Type: AWS::ApiGatewayV2::Integration
    Properties:
      ApiId: !Ref Api
      IntegrationType: AWS_PROXY
      IntegrationUri: !GetAtt AdminFunction.Arn
      PayloadFormatVersion: "2.0"

  AdminPermission:
    Type: AWS::Lambda::Permission
    Properties:
      Action: lambda:InvokeFunction
      FunctionName: !Ref AdminFunction
      Principal: apigateway.amazonaws.com
      SourceArn: !Sub arn:${AWS::Partition}:execute-api:${AWS::Region}:${AWS::AccountId}:${Api}/*

  ConsoleRoute:
    Type: AWS::ApiGatewayV2::Route
    Properties:
      ApiId: !Ref Api
      RouteKey: GET /admin
      Target: !Sub integrations/${AdminIntegration}

  AdminRoute:
    Type: AWS::ApiGatewayV2::Route
    Properties:
      ApiId: !Ref Api
      RouteKey: ANY /admin/{proxy+}
      Target: !Sub integrations/${AdminIntegration}

  Alarms:
    Type: AWS::SNS::Topic

  AlarmSubscription:
    Type: AWS::SNS::Subscription
    Condition: HasAlarmEmail
    Properties:
      TopicArn: !Ref Alarms
      Protocol: email
      Endpoint: !Ref AlarmEmail

  JobsDeadLettersAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: A message in the jobs queue was dead-lettered
      Namespace: AWS/SQS
      MetricName: ApproximateNumberOfMessagesVisible
      Dimensions: [{Name: QueueName, Value: !GetAtt JobsDeadLetters.QueueName}]
      Statistic: Maximum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref Alarms]

  JobsAgeAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: The oldest message in the jobs queue is over 30 minutes old
      Namespace: AWS/SQS
      MetricName: ApproximateAgeOfOldestMessage
      Dimensions: [{Name: QueueName, Value: !GetAtt JobsQueue.QueueName}]
      Statistic: Maximum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 1800
      TreatMissingData: notBreaching
      AlarmActions: [!Ref Alarms]

  ExportsDeadLettersAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: A message in the exports queue was dead-lettered
      Namespace: AWS/SQS
      MetricName: ApproximateNumberOfMessagesVisible
      Dimensions: [{Name: QueueName, Value: !GetAtt ExportsDeadLetters.QueueName}]
      Statistic: Maximum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref Alarms]

  ExportsAgeAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: The oldest message in the exports queue is over 30 minutes old
      Namespace: AWS/SQS
      MetricName: ApproximateAgeOfOldestMessage
      Dimensions: [{Name: QueueName, Value: !GetAtt ExportsQueue.QueueName}]
      Statistic: Maximum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 1800
      TreatMissingData: notBreaching
      AlarmActions: [!Ref Alarms]

  WebhooksDeadLettersAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: A message in the webhooks queue was dead-lettered
      Namespace: AWS/SQS
      MetricName: ApproximateNumberOfMessagesVisible
      Dimensions: [{Name: QueueName, Value: !GetAtt WebhooksDeadLetters.QueueName}]
      Statistic: Maximum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref Alarms]

  WebhooksAgeAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: The oldest message in the webhooks queue is over 30 minutes old
      Namespace: AWS/SQS
      MetricName: ApproximateAgeOfOldestMessage
      Dimensions: [{Name: QueueName, Value: !GetAtt WebhooksQueue.QueueName}]
      Statistic: Maximum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 1800
      TreatMissingData: notBreaching
      AlarmActions: [!Ref Alarms]

  ErrorsAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: Functions are logging errors
      Namespace: Jobspine
      MetricName: Errors
      Dimensions: [{Name: Stack, Value: !Ref "AWS::StackName"}]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 4
      TreatMissingData: notBreaching
      AlarmActions: [!Ref Alarms]

  ModelDownAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: A model is down or rejecting its API key, and its jobs are deferred
      Namespace: Jobspine
      MetricName: ModelDown
      Dimensions: [{Name: Stack, Value: !Ref "AWS::StackName"}]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 2
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref Alarms]

  ModelOutOfCreditAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: A model provider's account is out of credit or over its spending limit, so jobs are deferred or use the fallback_model; add credit or raise the limit, and deferred jobs resume automatically
      Namespace: Jobspine
      MetricName: ModelOutOfCredit
      Dimensions: [{Name: Stack, Value: !Ref "AWS::StackName"}]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref Alarms]

  SchedulerSilentAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: The scheduler has not run for 15 minutes, so schedules do not fire and lost SQS messages are not resent
      Namespace: AWS/Lambda
      MetricName: Invocations
      Dimensions: [{Name: FunctionName, Value: !Ref SchedulerFunction}]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 3
      ComparisonOperator: LessThanThreshold
      Threshold: 1
      TreatMissingData: breaching
      AlarmActions: [!Ref Alarms]

  GateThrottlesAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: Lambda is throttling requests to the gate; increase the account's concurrency quota
      Namespace: AWS/Lambda
      MetricName: Throttles
      Dimensions: [{Name: FunctionName, Value: !Ref GateFunction}]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref Alarms]

  GateCrashesAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: The gate function crashed or timed out
      Namespace: AWS/Lambda
      MetricName: Errors
      Dimensions: [{Name: FunctionName, Value: !Ref GateFunction}]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref Alarms]

  WorkerCrashesAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: The worker function crashed or timed out
      Namespace: AWS/Lambda
      MetricName: Errors
      Dimensions: [{Name: FunctionName, Value: !Ref WorkerFunction}]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref Alarms]

  ExportCrashesAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: The export function crashed or timed out
      Namespace: AWS/Lambda
      MetricName: Errors
      Dimensions: [{Name: FunctionName, Value: !Ref ExportFunction}]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref Alarms]

  WebhookCrashesAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: The webhook function crashed or timed out
      Namespace: AWS/Lambda
      MetricName: Errors
      Dimensions: [{Name: FunctionName, Value: !Ref WebhookFunction}]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref Alarms]

  SchedulerCrashesAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: The scheduler function crashed or timed out
      Namespace: AWS/Lambda
      MetricName: Errors
      Dimensions: [{Name: FunctionName, Value: !Ref SchedulerFunction}]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref Alarms]

  AdminCrashesAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: The admin function crashed or timed out
      Namespace: AWS/Lambda
      MetricName: Errors
      Dimensions: [{Name: FunctionName, Value: !Ref AdminFunction}]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref Alarms]

Outputs:
  Url:
    Value: !GetAtt Api.ApiEndpoint
  ApiId:
    Value: !Ref Api
  Bucket:
    Value: !Ref Bucket
  AlarmTopic:
    Value: !Ref Alarms
