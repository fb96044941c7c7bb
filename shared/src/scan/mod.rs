//! The checkpointed, paginated scan under exports, backfills and purges. It can span any number of leases.

mod interface;
mod scanner;

pub use interface::{Scan, ScanPage, ScanPosition};
pub(crate) use scanner::Scanner;
