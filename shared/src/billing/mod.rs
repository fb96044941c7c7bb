//! A job's cost ledger and budget, tenants' monthly budgets, and the usage totals.

mod budget_record;
mod ledger;
mod monthly_budget;
mod usage;

pub use ledger::{LeaseState, Ledger, Reservation};
pub use monthly_budget::{MonthlyBudgets, MonthlyDecision, MonthlyReservation, find_budget_rejection};
pub use usage::UsageAggregator;
