use jobspine::model::{Spend, verify_chain};
use jobspine_tests::{
    FaultAction, TestApp,
    simulation::{self, InjectedBug},
};
use serde_json::json;

#[tokio::test]
async fn crash_at_any_job_write_loses_no_data() {
    let steps = "steps = [{ name = 'a', model = 'mock', prompt = '{{ job.id }}' }, { name = 'b', sleep = '1m' }, { name = 'c', value = 'steps.a * 300' }]";
    let app = TestApp::start(&format!("[job_types.work]\nSCHEMA\n{steps}")).await;
    let body = json!({"job_type": "work", "schema_version": "1", "input": {}, "webhook_url": app.receiver.url});
    for crash_point in 0.. {
        let (id, crashing_container, mut write_count) =
            (app.call_api("POST /v1/jobs", body.clone()).await.expect_job_id(), app.create_container(), 0);
        crashing_container.fault_injector.set_hook(move |call| {
            write_count += usize::from(call.is_write());
            match crash_point % 2 {
                _ if !call.is_write() || write_count != crash_point / 2 + 1 => FaultAction::Forward,
                0 => FaultAction::CrashBefore,
                _ => FaultAction::CrashAfter,
            }
        });
        crashing_container.drain_queues().await;
        app.advance_clock("62s");
        app.container.tick_scheduler().await;
        crashing_container.drain_queues().await;
        app.finish_job(&id).await;
        app.advance_and_drain("62s").await;

        let (costs, claims) = (app.get_cost_rows(&id).await, app.get_verified_claims(&id).await);
        assert_eq!(claims.result.get().len(), 300 * id.as_str().len() + 2);
        assert_eq!(verify_chain(&costs, Some(&claims.provenance.ledger_head)), Ok(0));
        let call_count =
            app.provider.get_requests().iter().filter(|request| request.get_prompt() == id.as_str()).count() as u64;
        let spend = Spend::of(&costs);
        assert!(
            spend.calls - spend.unknown_calls == 1 && call_count <= spend.calls,
            "crash point {crash_point}: {call_count} calls, {spend:?}"
        );
        assert!(
            app.receiver.get_requests().iter().any(|request| request.json["job_id"] == id.as_str()),
            "crash point {crash_point}"
        );
        assert_eq!(app.get_admin_json("/usage?since=2000-01-01").await["total"]["completed"], crash_point + 1);
        if !crashing_container.fault_injector.crashed.is_cancelled() {
            assert!(crash_point >= 2 * 18, "too few crash points: {crash_point}");
            break;
        }
    }
}

#[tokio::test]
async fn invariants_hold_under_simulated_faults() {
    for seed in 1..=3 {
        let report = simulation::run_simulation(seed, 30, InjectedBug::None).await.unwrap();
        assert!(report.completed >= 15 && report.crashes + report.pauses > 0, "{report:?}");
    }
}

async fn assert_bug_detected(injected_bug: InjectedBug, expected: &str) {
    for seed in 1..=20 {
        if let Err(violation) = simulation::run_simulation(seed, 24, injected_bug).await
            && violation.contains(expected)
        {
            return;
        }
    }
    panic!("the simulation passed with {injected_bug:?}");
}

#[tokio::test]
async fn simulation_detects_missing_epoch_check() {
    assert_bug_detected(InjectedBug::NoEpochCheck, "write with a stale epoch was applied").await;
}

#[tokio::test]
async fn simulation_detects_missing_intent() {
    assert_bug_detected(InjectedBug::NoIntent, "ledger is missing calls").await;
}

#[tokio::test]
async fn simulation_detects_missing_sweep() {
    assert_bug_detected(InjectedBug::NoSweep, "job is not closed").await;
}

/// `JOBSPINE_SEEDS=1..101 cargo test --release -- --ignored --nocapture long_simulation`
#[tokio::test]
#[ignore = "runs for several minutes"]
async fn long_simulation() {
    let seeds = std::env::var("JOBSPINE_SEEDS").unwrap_or_else(|_| "1..101".into());
    let (start, end) = seeds.split_once("..").expect("JOBSPINE_SEEDS must be a range such as 1..101");
    for seed in start.parse::<u64>().unwrap()..end.parse().unwrap() {
        println!("seed {seed}: {:?}", simulation::run_simulation(seed, 100, InjectedBug::None).await.unwrap());
    }
}
