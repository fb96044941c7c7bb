//! Decides how a rerun handles an `http` step, given the requests of the submission's earlier runs.

use std::collections::HashMap;

use http::StatusCode;

use crate::{
    model::{Digest, JobId, is_retryable_status},
    store::{JournalEntry, Outcome, StepKind, StoredText},
};

/// The idempotency key of a step's requests, unless its entries record another.
pub fn build_idempotency_key(job_id: &JobId, step: &str) -> String {
    format!("{job_id}:{step}")
}

#[derive(Debug, PartialEq)]
pub enum RequestPlan {
    Send {
        idempotency_key: String,
    },
    Reuse {
        idempotency_key: String,
        source: JobId,
        response: StoredText,
    },
    /// `source` made the side effect with another request.
    RefuseChanged {
        source: JobId,
    },
    /// `source` made the side effect, but its response could not be stored.
    RefuseUnusable {
        source: JobId,
    },
}

/// What is known about the side effect of the requests that share an idempotency key.
#[derive(Debug)]
enum Effect {
    /// The service rejected every request.
    None,
    Unknown,
    Made {
        source: JobId,
        input_sha256: Digest,
        response: Option<StoredText>,
    },
}

#[derive(Default)]
pub struct SideEffects {
    by_key: HashMap<String, Effect>,
    /// In these two indexes, each step's or request's keys are sorted by run.
    keys_by_step: HashMap<String, Vec<(usize, String, Digest)>>,
    keys_by_request: HashMap<Digest, Vec<(usize, String)>>,
    /// The step of this job that uses each key. A key serves one step, so two identical requests stay two.
    steps_by_key: HashMap<String, String>,
}

impl SideEffects {
    /// `entries` is this job's own journal.
    pub fn new(entries: &[JournalEntry]) -> Self {
        let claims =
            entries.iter().filter_map(|it| Some((it.http.as_ref()?.idempotency_key.clone()?, it.step.clone())));
        Self { steps_by_key: claims.collect(), ..Self::default() }
    }

    /// Adds the `http` entries of the run at `run_index` of the chain.
    pub fn add_run(&mut self, run_index: usize, job_id: &JobId, entries: &[JournalEntry]) {
        for entry in entries.iter().filter(|entry| entry.kind == Some(StepKind::Http)) {
            let Some(input_sha256) = entry.input_sha256.clone() else { continue };
            let record = entry.http.clone().unwrap_or_default();
            let key = record.idempotency_key.unwrap_or_else(|| build_idempotency_key(job_id, &entry.step));
            insert_sorted(self.keys_by_request.entry(input_sha256.clone()).or_default(), (run_index, key.clone()));
            let step_keys = self.keys_by_step.entry(entry.step.clone()).or_default();
            insert_sorted(step_keys, (run_index, key.clone(), input_sha256.clone()));
            let source = record.reused_from.unwrap_or_else(|| job_id.clone());
            let effect = match (&entry.outcome, record.status.and_then(|status| StatusCode::from_u16(status).ok())) {
                (Outcome::Succeeded { output }, _) => {
                    Effect::Made { source, input_sha256, response: Some(output.clone()) }
                }
                (_, Some(status)) if status.is_success() => Effect::Made { source, input_sha256, response: None },
                (_, Some(status)) if status.is_client_error() && !is_retryable_status(status) => Effect::None,
                _ => Effect::Unknown,
            };
            let known = self.by_key.entry(key).or_insert(Effect::None);
            if effect.rank() > known.rank() {
                *known = effect;
            }
        }
    }

    /// Plans one step's request. Calling it again for the same step returns the same plan.
    pub fn plan_request(&mut self, first_run: &JobId, step: &str, input_sha256: &Digest) -> RequestPlan {
        let is_available = |key: &&String| self.steps_by_key.get(*key).is_none_or(|user| user == step);
        let step_keys = self.keys_by_step.get(step).map_or(&[][..], Vec::as_slice).iter().rev();
        let own_identical = step_keys.clone().filter(|(.., sent)| sent == input_sha256).map(|(_, key, _)| key);
        let any_identical = self.keys_by_request.get(input_sha256).into_iter().flatten().map(|(_, key)| key);
        let changed_source = step_keys.clone().find_map(|(_, key, _)| match &self.by_key[key] {
            Effect::Made { source, input_sha256: sent, .. } if sent != input_sha256 => Some(source.clone()),
            _ => None,
        });
        let mut identical = own_identical.chain(any_identical).filter(is_available);
        let is_made = |key: &&String| matches!(self.by_key[*key], Effect::Made { .. });
        let key = match (identical.clone().next().filter(|_| changed_source.is_none()), changed_source) {
            (Some(key), _) => Some(key),
            (None, Some(source)) => match identical.find(is_made) {
                None => return RequestPlan::RefuseChanged { source },
                made => made,
            },
            // The service may have executed the earlier request, and can then reject this one by its key.
            (None, None) => (step_keys.clone().map(|(_, key, _)| key).filter(is_available))
                .find(|key| matches!(self.by_key[*key], Effect::Unknown)),
        };
        // A request that left no entry, because its worker crashed, used the first run's key.
        let idempotency_key = key.cloned().unwrap_or_else(|| match build_idempotency_key(first_run, step) {
            key if step_keys.len() == 0 => key,
            key => format!("{key}:{}", &input_sha256.as_str()[..16]),
        });
        self.steps_by_key.insert(idempotency_key.clone(), step.to_owned());
        match self.by_key.get(&idempotency_key) {
            Some(Effect::Made { source, input_sha256: sent, response }) => match (source.clone(), response.clone()) {
                (source, _) if sent != input_sha256 => RequestPlan::RefuseChanged { source },
                (source, Some(response)) => RequestPlan::Reuse { idempotency_key, source, response },
                (source, None) => RequestPlan::RefuseUnusable { source },
            },
            _ => RequestPlan::Send { idempotency_key },
        }
    }
}

impl Effect {
    /// Of the entries that share a key, the one with the highest rank determines the effect.
    fn rank(&self) -> u8 {
        match self {
            Self::None => 0,
            Self::Unknown => 1,
            Self::Made { response: None, .. } => 2,
            Self::Made { response: Some(_), .. } => 3,
        }
    }
}

fn insert_sorted<T: Ord>(items: &mut Vec<T>, item: T) {
    if let Err(index) = items.binary_search(&item) {
        items.insert(index, item);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::Time;

    /// A `status` of 0 is a timeout, and 299 a successful response that is not JSON.
    fn build_entry(step: &str, body: &str, status: u16) -> JournalEntry {
        let entry = json!({
            "step": step, "number": 1, "token": "t", "started_at": Time::MIN, "kind": "http",
            "input_sha256": Digest::of(body), "state": if status == 200 { "done" } else { "failed" },
            "output": StoredText::Text(format!("response of {step}")), "http": {"status": (status > 0).then_some(status)},
        });
        serde_json::from_value(entry).unwrap()
    }

    fn plan_requests(past: &[(&str, &str, u16)], requests: &[(&str, &str)]) -> Vec<String> {
        let (first_run, mut effects) = (JobId::random(), SideEffects::default());
        let entries = Vec::from_iter(past.iter().map(|(step, body, status)| build_entry(step, body, *status)));
        effects.add_run(0, &first_run, &entries);
        let describe_plan = |(step, body): &(&str, &str)| {
            let plan = effects.plan_request(&first_run, step, &Digest::of(body));
            assert_eq!(effects.plan_request(&first_run, step, &Digest::of(body)), plan);
            match plan {
                RequestPlan::Send { idempotency_key: key } => format!("send {key}")
                    .replace(first_run.as_str(), "first")
                    .replace(&Digest::of(body).as_str()[..16], "hash"),
                RequestPlan::Reuse { response: StoredText::Text(text), .. } => text,
                RequestPlan::RefuseChanged { .. } => "changed".into(),
                RequestPlan::RefuseUnusable { .. } => "unusable".into(),
                plan => panic!("{plan:?}"),
            }
        };
        requests.iter().map(describe_plan).collect()
    }

    #[test]
    fn the_plan_depends_on_the_earlier_responses_and_on_whether_the_request_changed() {
        for (statuses, expected_if_identical, expected_if_changed) in [
            (&[][..], "send first:a", "send first:a"),
            (&[200], "response of a", "changed"),
            (&[503, 200], "response of a", "changed"),
            (&[299], "unusable", "changed"),
            (&[0], "send first:a", "send first:a"),
            (&[400], "send first:a", "send first:a:hash"),
            (&[0, 400], "send first:a", "send first:a"),
        ] {
            let past = Vec::from_iter(statuses.iter().map(|status| ("a", "x", *status)));
            assert_eq!(plan_requests(&past, &[("a", "x")]), [expected_if_identical], "{statuses:?}");
            assert_eq!(plan_requests(&past, &[("a", "y")]), [expected_if_changed], "{statuses:?}");
        }
    }

    #[test]
    fn renamed_and_reordered_steps_find_their_own_requests() {
        let past = [("a", "x", 200), ("b", "y", 200), ("c", "z", 0)];
        let expected = ["response of b", "response of a", "send first:c"];
        assert_eq!(plan_requests(&past, &[("a", "y"), ("b", "x"), ("renamed", "z")]), expected);
    }

    #[test]
    fn one_response_serves_one_step() {
        let past = [("a", "x", 200)];
        assert_eq!(plan_requests(&past, &[("a", "x"), ("b", "x")]), ["response of a", "send first:b"]);
        assert_eq!(plan_requests(&past, &[("b", "x"), ("a", "x")]), ["response of a", "send first:a:hash"]);
    }
}
