//! All end-to-end tests are in one binary, because linking is slow.

mod access;
mod backfills_and_purges;
mod config;
mod cron;
mod exports;
mod faults;
mod format1;
mod gate;
mod layers;
mod ledger;
mod limits;
mod operator;
mod outages;
mod pipelines;
mod providers;
mod races;
mod reference;
mod replay;
mod reruns;
mod rust_api;
mod signing;
mod store_failures;
mod webhook_throttling;
mod webhooks;
mod worker;
