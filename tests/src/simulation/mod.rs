//! Runs the real handlers under seeded faults, then disables the faults and requires the system to converge.
//!
//! The seed determines the workload and each process's fault sequence. Socket timing determines the interleaving,
//! so a seed is likely, but not guaranteed, to reproduce a failure.

mod faults;
mod invariants;

use std::{collections::HashMap, sync::Arc};

use axum::body::Body;
use jobspine::{
    model::{JobId, Queue, Status},
    store::AttributeValue,
};
use serde_json::{Value, json};
use tokio::task::JoinHandle;
use tower::ServiceExt;

pub use faults::InjectedBug;

use crate::{Container, Latch, TestApp, build_status_response};

const BUDGET_USD: &str = "0.0009";
const MONTHLY_BUDGET_USD: &str = "0.0004";
const MAX_BACKLOG: usize = 4;
const GREEDY_JOB_COUNT: usize = 24;
const THROTTLED_PERCENTILES: std::ops::Range<u8> = 90..96;
const STABLE_ROWS: usize = 40;

const CONFIG: &str = r#"
[models.first]
provider = "openai"
model = "first"
base_url = "PROVIDER/first"
price = { ref = "first", input = "0.1", output = "0.2" }
fallback_model = "second"
requests_per_minute = 60000

[models.second]
provider = "openai"
model = "second"
base_url = "PROVIDER/second"
price = { ref = "second", input = "0.2", output = "0.4" }

[job_types.work]
SCHEMA
budget_usd = "0.0009"
timeout = "30d"
units = "1"
retry = { attempts = 3, base = "6s", max_delay = "1m" }
steps = [
  { name = "parts", for_each = "input.items", model = "mock", prompt = "{{ job.id }} {{ item }}", max_tokens = 20 },
  { name = "charge", http = "RECEIVER/charge", body = "job.first_run_id" },
  { name = "nap", sleep = "20m", when = "input.nap" },
  { name = "merge", model = "first", prompt = "{{ job.id }} {{ steps.parts | length }}", max_tokens = 20, output_schema.type = "integer" },
]

[export_sources.orders]
table = "orders"
tenant_key = "org"
columns = ["id", "note"]
max_part_bytes = 300

[webhooks]
retry = ["5s", "30s"]
job_retry = ["5s", "30s"]
disable_after = 1000000
"#;

#[derive(Debug, Default)]
pub struct Report {
    pub accepted: usize,
    pub completed: usize,
    pub crashes: usize,
    pub pauses: usize,
    pub calls: usize,
    pub unknown_calls: u64,
}

struct Simulation {
    app: TestApp,
    seed: u64,
    rng: fastrand::Rng,
    injected_bug: InjectedBug,
    faults_disabled: bool,
    limited_key: String,
    greedy_key: String,
    /// Each job that was accepted with a 202, and its first observed terminal status.
    jobs: HashMap<JobId, Option<Status>>,
    exports: Vec<JobId>,
    /// Paused processes, with the round in which each resumes.
    paused: Vec<(usize, Latch, Arc<Container>, JoinHandle<()>)>,
    report: Report,
}

/// Selects a mock server's response to its request number `request_index`.
fn draw_percentile(seed: u64, request_index: usize) -> u8 {
    fastrand::Rng::with_seed((seed << 32) ^ request_index as u64).u8(..100)
}

/// Simulates `job_count` jobs. The error contains `seed` and the first invariant violation.
pub async fn run_simulation(seed: u64, job_count: usize, injected_bug: InjectedBug) -> Result<Report, String> {
    let app = TestApp::start_with(CONFIG, jobspine::Registry::new(), &[("JOBS_PER_WORKER", "6")]).await;
    let limited_key = app.create_tenant_key("limited").await;
    let (rng, faults_disabled) = (fastrand::Rng::with_seed(seed), false);
    let (greedy_key, jobs, exports, paused, report) = Default::default();
    let mut simulation = Simulation {
        app,
        seed,
        rng,
        injected_bug,
        faults_disabled,
        limited_key,
        greedy_key,
        jobs,
        exports,
        paused,
        report,
    };
    match Box::pin(simulation.run_rounds(job_count)).await {
        Ok(()) => Ok(simulation.report),
        Err(violation) => Err(format!("seed {seed}: {violation:#}")),
    }
}

impl Simulation {
    async fn run_rounds(&mut self, job_count: usize) -> anyhow::Result<()> {
        self.set_up_fixtures().await;
        // A greedy tenant's backlog fills every container before the others submit.
        let greedy_key = self.app.create_tenant_key("greedy").await;
        for _ in 0..job_count.min(GREEDY_JOB_COUNT) {
            self.app.submit_job_as(&greedy_key, "echo", json!(1)).await.expect_job_id();
        }
        self.greedy_key = greedy_key;
        let fault_round_count = job_count.div_ceil(6) + 6;
        for round in 0..fault_round_count {
            for _ in 0..6.min(job_count.saturating_sub(self.jobs.len())) {
                self.submit_job().await;
            }
            self.run_operator_action(round).await;
            self.run_round(round).await?;
        }
        self.faults_disabled = true;
        for round in fault_round_count..fault_round_count + 60 {
            self.run_round(round).await?;
            if self.paused.is_empty() && self.is_idle().await? {
                break;
            }
            self.app.advance_clock("10m");
        }
        self.check_final_state().await
    }

    async fn set_up_fixtures(&mut self) {
        let (app, seed) = (&self.app, self.seed);
        let draw_percentile = move |request_index| draw_percentile(seed, request_index);
        app.provider.respond_with(move |request| match draw_percentile(request.index) {
            _ if request.get_prompt().ends_with("poison") => build_status_response(400),
            ..4 => build_status_response(503),
            percentile if THROTTLED_PERCENTILES.contains(&percentile) => build_status_response(429),
            4..8 if request.path.starts_with("/first") => build_status_response(402),
            8..25 if request.path.starts_with("/first") => build_status_response(400),
            25..85 if request.json["model"] != "mock-1" => {
                request.build_response("<think>1</think>```\n{\"value\": 7}\n```")
            }
            85..90 => request.build_response(""),
            _ => request.build_echo_response(),
        });
        app.receiver.respond_with(move |request| {
            build_status_response(if request.path == "/broken" || draw_percentile(request.index) < 20 {
                500
            } else {
                200
            })
        });
        app.call_api(
            "POST /v1/endpoints",
            json!({"url": format!("{}/broken", app.receiver.url), "topics": ["job.failed"]}),
        )
        .await
        .expect_success();
        app.call_admin_api(
            "PUT /tenants/limited",
            json!({"max_backlog": MAX_BACKLOG, "monthly_budget_usd": MONTHLY_BUDGET_USD}),
        )
        .await
        .expect_success();
        app.create_orders_table().await;
        for id in 0..STABLE_ROWS {
            app.put_order("acme", &format!("{id:03}"), &[]).await;
        }
        // Only the second export selects `note`, so only it can exceed `max_part_bytes`.
        app.put_order("acme", "030-long", &[("note", AttributeValue::S("x".repeat(400)))]).await;
        for columns in [json!(["id"]), json!(["id", "note"])] {
            let request = json!({"source": "orders", "format": "csv", "batch": 3, "columns": columns});
            self.exports.push(app.call_api("POST /v1/exports", request).await.expect_job_id());
        }
    }

    /// Submits one job, retrying with the same idempotency key until the response is a 202 or a 429.
    async fn submit_job(&mut self) {
        let mut items: Vec<String> = (0..self.rng.usize(1..=3)).map(|item| item.to_string()).collect();
        match self.rng.u8(..20) {
            0 => items.push("poison".into()),
            1 => items.push("x".repeat(800)),
            _ => {}
        }
        let input = json!({"items": items, "nap": self.rng.u8(..10) == 0});
        let body =
            json!({"job_type": "work", "schema_version": "1", "input": input, "webhook_url": self.app.receiver.url});
        let (key, idempotency_key) =
            (if self.rng.u8(..6) == 0 { &self.limited_key } else { &self.app.key }.clone(), self.rng.u64(..));
        loop {
            let request = http::Request::post("/v1/jobs").header("authorization", format!("Bearer {key}"));
            let request = request.header("idempotency-key", idempotency_key).body(Body::from(body.to_string()));
            let (gate, _) = self.create_process();
            let response_future =
                jobspine_gate::router(gate.stores.clone()).oneshot(request.expect("the request should be valid"));
            let crashed_or_paused = async {
                tokio::select! {
                    () = gate.fault_injector.crashed.cancelled() => {}
                    () = gate.fault_injector.paused.cancelled() => {}
                }
            };
            let response =
                tokio::select! { Ok(response) = response_future => response, () = crashed_or_paused => continue };
            match response.status().as_u16() {
                202 => {
                    let body = axum::body::to_bytes(response.into_body(), 1000)
                        .await
                        .expect("the response body should be readable");
                    let accepted: jobspine::api::Accepted =
                        serde_json::from_slice(&body).expect("the response should have a job id");
                    self.jobs.insert(accepted.job_id, None);
                    return;
                }
                429 => return,
                other => assert_eq!(other, 503),
            }
        }
    }

    /// Stops a random unfinished job with probability 1/3, reruns a random terminal job, and inserts rows into the
    /// table that is being exported.
    async fn run_operator_action(&mut self, round: usize) {
        let mut unfinished: Vec<&JobId> =
            self.jobs.iter().filter(|(_, terminal_status)| terminal_status.is_none()).map(|(id, _)| id).collect();
        unfinished.sort();
        if let Some(job_id) = self.rng.choice(unfinished).filter(|_| self.rng.u8(..3) == 0) {
            self.app.call_admin_api("POST /jobs/stop", json!({"job_ids": [job_id]})).await.expect_success();
        }
        let mut terminal = Vec::from_iter(self.jobs.iter().filter(|(_, status)| status.is_some()).map(|(id, _)| id));
        terminal.sort();
        // A rerun bypasses `max_backlog`, so the limited tenant's jobs are not rerun.
        if let Some(job_id) = self.rng.choice(terminal)
            && self.app.get_row(job_id).await.tenant.as_str() == "acme"
        {
            let (key, body) = (round.to_string(), json!({"job_ids": [job_id]}).to_string());
            let headers = [("idempotency-key", key.as_str())];
            self.app
                .send_request("POST /admin/v1/jobs/rerun", &self.app.admin_key, &headers, body)
                .await
                .expect_success();
        }
        for _ in 0..3 {
            self.app.put_order("acme", &format!("{:03}-new-{round}", self.rng.usize(..STABLE_ROWS)), &[]).await;
        }
    }

    fn create_process(&mut self) -> (Arc<Container>, Latch) {
        let (container, latch) = (self.app.create_container(), Latch::default());
        container.fault_injector.set_hook(faults::create_hook(
            self.rng.u64(..),
            !self.faults_disabled,
            self.injected_bug,
            latch.clone(),
        ));
        (container, latch)
    }

    /// Runs new processes until each finishes, crashes or pauses, then advances the clock past the lease duration.
    async fn run_round(&mut self, round: usize) -> anyhow::Result<()> {
        if self.injected_bug != InjectedBug::NoSweep {
            let (first, second) = (self.create_process().0, self.create_process().0);
            let tick = async |container: &Container| {
                container.fault_injector.paused.run_until_cancelled(container.tick_scheduler()).await
            };
            tokio::join!(tick(&first), tick(&second));
        }
        let mut running = Vec::new();
        for queue in [Queue::Jobs, Queue::Jobs, Queue::Jobs, Queue::Exports, Queue::Webhooks, Queue::Webhooks] {
            let (container, latch) = self.create_process();
            let task_container = container.clone();
            running.push((
                container,
                latch,
                tokio::spawn(async move { while task_container.invoke_handler(queue).await {} }),
            ));
        }
        let resuming: Vec<_> = self.paused.extract_if(.., |(resume_round, ..)| *resume_round <= round).collect();
        resuming.iter().for_each(|(_, latch, ..)| latch.open());
        for (container, latch, mut task) in running {
            tokio::select! {
                join_result = &mut task => join_result?,
                () = container.fault_injector.paused.cancelled() => {
                    self.report.pauses += 1;
                    self.paused.push((round + self.rng.usize(1..=3), latch, container.clone(), task));
                }
            }
            self.check_process(&container)?;
        }
        for (_, _, container, task) in resuming {
            task.await?;
            self.check_process(&container)?;
        }
        self.check_progress().await?;
        self.app.advance_clock("62s");
        Ok(())
    }

    async fn is_idle(&self) -> anyhow::Result<bool> {
        let stores = &self.app.stores;
        let due_counts =
            [stores.jobs.count_due(Queue::Jobs, 1).await?, stores.jobs.count_due(Queue::Exports, 1).await?];
        Ok(due_counts == [jobspine::store::DueCounts::default(); 2]
            && stores.deliveries.list_overdue(jobspine::model::Time::MAX, 1).await?.is_empty())
    }

    async fn poll_job(&self, job_id: &JobId, tenant: &str) -> Value {
        let key = match tenant {
            "limited" => &self.limited_key,
            "greedy" => &self.greedy_key,
            _ => &self.app.key,
        };
        self.app.send_request(&format!("GET /v1/jobs/{job_id}"), key, &[], "").await.expect_success()
    }
}
