fn main() -> anyhow::Result<()> {
    jobspine::store::run_function(async |stores| jobspine_scheduler::Scheduler::new(stores).serve().await)
}
