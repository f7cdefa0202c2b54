//! Runs many seeds: `cargo run --release -p remuster-sim --example seeds -- 100000`.

use std::process::ExitCode;

fn main() -> ExitCode {
    let count: u64 = std::env::args().nth(1).and_then(|count| count.parse().ok()).unwrap_or(10_000);
    let (mut broken, mut completed, mut incidents, mut crashes) = (0, 0, 0, 0);
    for result in (0..count).map(remuster_sim::simulate) {
        match result {
            Ok(run) => {
                (completed, incidents, crashes) = (
                    completed + u64::from(run.completed),
                    incidents + run.incidents,
                    crashes + run.controller_crashes,
                )
            }
            Err(rule) => {
                eprintln!("{rule}");
                broken += 1;
            }
        }
    }
    println!(
        "{count} seeds: {broken} broke a rule, {completed} completed; {incidents} incidents, {crashes} controller crashes"
    );
    ExitCode::from(u8::from(broken > 0))
}
