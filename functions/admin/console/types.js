// The operator API's response types, for the type checker. Browsers never load this file.
// Amounts of money are decimal strings, and times are RFC 3339 in UTC.

/**
 * @template T
 * @typedef {{data: T[], next_cursor?: string | null}} List
 */

/**
 * @typedef {object} Job
 * @property {string} job_id
 * @property {string} job_type
 * @property {string} schema_version
 * @property {"accepted" | "queued" | "running" | "completed" | "failed"} status
 * @property {string} tenant
 * @property {string?} key_id
 * @property {unknown} metadata
 * @property {string?} webhook_url
 * @property {string} created_at
 * @property {string?} started_at
 * @property {string?} stop_requested_at
 * @property {string} [completed_at]
 * @property {string} [rerun_of]
 * @property {string} [superseded_by]
 * @property {unknown} units A number, a raw JSON number, or null.
 * @property {{code: string, step?: string, detail?: string}} [failure]
 */

/**
 * @typedef {object} JobDetailFields
 * @property {unknown} payload
 * @property {string} payload_ref
 * @property {string} payload_sha256
 * @property {{work: unknown}?} definition
 * @property {string} definition_sha256
 * @property {unknown} [result]
 * @property {unknown} [envelope]
 * @property {string} [envelope_url]
 * @property {string[]} errors
 * @property {Attempt[]} attempts
 * @property {number} attempts_omitted
 * @property {Spend} spend
 * @property {string?} ledger_head
 * @property {VerificationResult} chain
 * @property {VerificationResult?} signature
 * @property {Delivery[]} deliveries
 */

/** @typedef {Job & JobDetailFields} JobDetail */
/** @typedef {{ok: boolean, fault: string?}} VerificationResult */
/** @typedef {{endpoint_id: string?, state: string, attempts: number, code: string?, next_at: string?}} Delivery */
/** @typedef {{format: string, parts: number, rows: number, bytes: number, sha256: string}} Manifest */

/**
 * @typedef {object} Attempt
 * @property {string} step
 * @property {number} number
 * @property {"open" | "done" | "rejected" | "failed" | "abandoned"} state
 * @property {string} started_at
 * @property {string?} ended_at
 * @property {string?} wake_at
 * @property {string?} retry_at
 * @property {string?} error
 * @property {string?} system
 * @property {string?} prompt
 * @property {string?} output
 * @property {boolean} input_changed
 * @property {boolean} truncated
 * @property {string?} raw_output The verbatim response, if it differs from `output`.
 * @property {number?} repair_of The number of the attempt whose rejected output was sent to the model.
 * @property {string?} repair_prompt The user message that followed that output.
 * @property {string?} model
 * @property {string?} response_model
 * @property {string?} fallback_model The name of the `[models]` entry, if a fallback was called.
 * @property {string?} outcome
 * @property {string?} cost_usd
 * @property {string?} reused_from
 */

/**
 * @typedef {object} Spend
 * @property {number} calls
 * @property {number} input_tokens
 * @property {number} cache_read_tokens
 * @property {number} cache_write_tokens
 * @property {number} output_tokens
 * @property {string} cost_usd
 * @property {number} unknown_calls
 * @property {string} unknown_max_usd
 */

/**
 * @typedef {object} CostRow
 * @property {number} seq
 * @property {string} unit_id
 * @property {string} provider
 * @property {string} model
 * @property {string} [response_model]
 * @property {"standard" | "flex" | "batch"} [service_tier]
 * @property {string?} request_id
 * @property {string} pricing_ref
 * @property {"ok" | "error" | "unknown"} outcome
 * @property {number?} input_tokens
 * @property {number?} cache_read_tokens
 * @property {number?} cache_write_tokens
 * @property {number} [extended_cache_write_tokens]
 * @property {number?} output_tokens
 * @property {string?} cost_usd
 * @property {string?} [max_cost_usd]
 * @property {string} cumulative_after_usd
 */

/** @typedef {{jobs: number, completed: number, failed: number, failures: Record<string, number>}} Outcomes */
/** @typedef {Spend & Outcomes & {day?: string, tenant?: string, model?: string}} UsageRow */
/** @typedef {List<UsageRow> & {total: UsageRow}} Usage */

/**
 * @typedef {object} Queue
 * @property {string} queue
 * @property {number} tickets
 * @property {number} dead_letters
 * @property {number} waiting
 * @property {number} running
 * @property {boolean} capped
 * @property {string?} oldest_waiting_at
 */

/** @typedef {{model?: string, down_since?: string, probe_at?: string, reason?: string}} Outage */

/**
 * One tenant's jobs or requests that wait for one resource.
 * @typedef {object} Wait
 * @property {"job_slot" | "memory" | "socket" | "call_slot" | "provider_quota" | "service_rate" | "monthly_budget"}
 *   resource
 * @property {string?} target The queue, the model or the service's origin.
 * @property {string} tenant
 * @property {number} count
 * @property {string} since When the oldest began to wait.
 */

/**
 * @typedef {object} Overview
 * @property {string} now
 * @property {string} environment
 * @property {Queue[]} queues
 * @property {Outage[]} outages
 * @property {Wait[]} waits Oldest first.
 * @property {string?} last_sweep_at
 */

/**
 * @typedef {object} Reject
 * @property {string} ts_utc
 * @property {string} code
 * @property {string?} tenant
 * @property {string?} key_id
 * @property {string?} source_ip
 * @property {string?} pointer
 * @property {number?} line
 * @property {number?} column
 * @property {string} detail
 * @property {number} count
 */

/**
 * @typedef {object} Endpoint
 * @property {string} endpoint_id
 * @property {string} url
 * @property {string[]} topics
 * @property {string[]} header_names
 * @property {"enabled" | "disabled"} status
 * @property {number} consecutive_failures
 * @property {string} key_id
 * @property {string} created_at
 */

/**
 * @typedef {object} RevokedKey
 * @property {Endpoint[]} disabled_endpoints As many as fit the response.
 * @property {number} disabled_count
 */

/**
 * @typedef {object} DeliveryAttempt
 * @property {string} event_id
 * @property {string} topic
 * @property {number} attempt
 * @property {number?} status
 * @property {string?} code
 * @property {string} ts_utc
 * @property {number} duration_ms
 */

/**
 * @typedef {object} Tenant
 * @property {string} tenant
 * @property {number} rate_per_s
 * @property {number?} max_backlog
 * @property {string?} monthly_budget_usd
 * @property {boolean} suspended
 * @property {string} created_at
 */

/** @typedef {{key_id: string, tenant: string, signed: boolean, created_at: string, revoked_at: string?}} Key */

/** @typedef {{ts_utc: string, action: string, target: string, source_ip: string?}} AuditRecord */

/**
 * @typedef {object} Schedule
 * @property {string} name
 * @property {string} cron
 * @property {string} tz
 * @property {string} catch_up
 * @property {string} tenant
 * @property {string} job_type
 * @property {unknown} input
 * @property {string?} next_at
 */

/**
 * @typedef {object} Config
 * @property {{name: string, schemas: Record<string, any>}[]} job_types
 * @property {{name: string, columns: string[], scoped: boolean}[]} export_sources
 * @property {Schedule[]} schedules
 * @property {string[]} warnings
 */

/**
 * @typedef {object} BulkActionResult
 * @property {number} matched
 * @property {number} [already_rerun]
 * @property {{job_id: string, rerun_of?: string, skipped?: string}[]} jobs
 * @property {string?} next_cursor
 */

/**
 * The argument that the router passes to a page. `signal` aborts when the operator navigates away.
 * @typedef {{ids: string[], query: Record<string, string>, signal: AbortSignal}} PageContext
 */

export {};
