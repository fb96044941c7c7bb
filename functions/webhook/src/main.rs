fn main() -> anyhow::Result<()> {
    jobspine::store::run_function(async |stores| jobspine_webhook::create_consumer(stores)?.serve().await)
}
