//! Which outputs a pipeline's later expressions can read. The others are neither kept in memory nor fetched again.

use std::collections::HashSet;

use crate::config::{Action, Pipeline, Step, template::list_mentions};

/// The indexes of the steps whose outputs each step reads. A last entry is for the job's result and units.
pub(super) struct Reads(pub Vec<HashSet<usize>>);

impl Reads {
    pub fn analyze(pipeline: &Pipeline, units: Option<&str>) -> Self {
        let steps = &pipeline.steps;
        let resolve_names = |reader_index: usize, names: Vec<Option<&str>>| {
            // `steps` itself, as in `steps[name]`, can be any earlier output.
            let indexes = names.into_iter().map(|name| steps.iter().position(|step| name == Some(&step.name)));
            HashSet::from_iter(indexes.flat_map(|index| index.map_or(0..reader_index, |index| index..index + 1)))
        };
        let mut reads =
            Vec::from_iter(steps.iter().enumerate().map(|(index, step)| resolve_names(index, list_step_names(step))));
        let final_expressions = pipeline.result.as_deref().into_iter().chain(units);
        let mut final_reads =
            resolve_names(steps.len(), final_expressions.flat_map(|text| list_mentions(text, true, "steps")).collect());
        final_reads.extend(steps.len().checked_sub(1).filter(|_| pipeline.result.is_none()));
        reads.push(final_reads);
        Self(reads)
    }

    /// The outputs that the step at `start_index`, or anything after it, reads.
    pub fn list_from(&self, start_index: usize) -> HashSet<usize> {
        self.0[start_index..].iter().flatten().copied().collect()
    }
}

fn list_step_names(step: &Step) -> Vec<Option<&str>> {
    let (templates, expression) = match &step.action {
        Action::Prompt(prompt) => ([Some(&prompt.prompt), prompt.system.as_ref()], None),
        Action::Value(expression) => ([None, None], Some(expression)),
        Action::Http(http) => ([None, None], Some(&http.body)),
        Action::Sleep(_) => ([None, None], None),
    };
    let expressions = [expression, step.when.as_ref(), step.for_each.as_ref().map(|for_each| &for_each.items)];
    let in_templates = templates.into_iter().flatten().flat_map(|text| list_mentions(text, false, "steps"));
    in_templates.chain(expressions.into_iter().flatten().flat_map(|text| list_mentions(text, true, "steps"))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Bundle, config::Work};

    #[test]
    fn every_way_of_naming_an_output_keeps_it() {
        for (step, expected) in [
            ("value = 'input'", vec![]),
            ("value = 'steps.a.b'", vec![0]),
            ("value = 'steps.a[steps.b:]'", vec![0, 1]),
            ("value = \"steps['a']\"", vec![0, 1]),
            ("value = 'item', for_each = 'steps.b', when = 'steps.a'", vec![0, 1]),
            ("model = 'm', prompt = 'these steps {% for it in steps.b %}{% endfor %}'", vec![1]),
            ("model = 'm', prompt = '{% set all = steps %}{{ all.a }}'", vec![0, 1]),
            ("model = 'm', prompt = '{% set steps = steps.a %}'", vec![0, 1]),
            ("model = 'm', prompt = '{% if input %}{% set steps = 1 %}{% endif %}{{ steps.b }}'", vec![0, 1]),
            (
                "model = 'm', prompt = '{{ input | default(steps.a) }}', system = '{{ 1 if 1 is eq(steps.b) else 2 }}'",
                vec![0, 1],
            ),
        ] {
            let steps =
                format!("{{ name = 'a', value = '1' }}, {{ name = 'b', value = '1' }}, {{ name = 'c', {step} }}");
            let toml = format!("models.m.provider = 'local'\njob_types.t = {{ schemas.1 = {{}}, steps = [{steps}] }}");
            let Work::Pipeline(pipeline) = Bundle::new(toml).compile().unwrap().definitions.remove(0).work else {
                panic!()
            };
            let reads = Reads::analyze(&pipeline, None).0;
            assert_eq!((&reads[2], &reads[3]), (&HashSet::from_iter(expected), &HashSet::from([2])), "{step}");
        }
    }
}
