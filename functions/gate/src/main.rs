fn main() -> anyhow::Result<()> {
    jobspine::store::run_function(|stores| jobspine::api::serve(jobspine_gate::router(stores)))
}
