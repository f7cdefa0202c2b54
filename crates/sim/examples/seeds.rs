//! Runs the seeds below a number, or from one number up to another, on all cores:
//! `cargo run --profile simulation -p remuster-sim --example seeds -- 100000`.

use std::process::ExitCode;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;

fn main() -> ExitCode {
    let numbers: Result<Vec<u64>, _> = std::env::args().skip(1).map(|word| word.parse()).collect();
    let seeds = match numbers.as_deref() {
        Ok(&[end]) => 0..end,
        Ok(&[start, end]) => start..end,
        _ => {
            eprintln!("usage: seeds [FIRST] END");
            return ExitCode::from(2);
        }
    };
    let next = AtomicU64::new(seeds.start);
    let [broken, jobs, incidents, crashes] = [0; 4].map(AtomicU64::new);
    let work = || {
        let own = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
        for result in own.take_while(|seed| seeds.contains(seed)).map(simulate) {
            match result {
                Ok(run) => {
                    let count = run.jobs.iter().map(|job| job.incidents.len() as u64).sum();
                    incidents.fetch_add(count, Relaxed);
                    jobs.fetch_add(run.jobs.len() as u64, Relaxed);
                    crashes.fetch_add(run.controller_crashes.into(), Relaxed);
                }
                Err(rule) => {
                    eprintln!("{rule}");
                    broken.fetch_add(1, Relaxed);
                }
            }
        }
    };
    thread::scope(|scope| {
        (0..thread::available_parallelism().map_or(1, usize::from))
            .for_each(|_| _ = scope.spawn(work))
    });
    println!(
        "seeds {seeds:?}: {broken:?} broke a rule; {jobs:?} jobs, {incidents:?} incidents, {crashes:?} controller crashes"
    );
    ExitCode::from(u8::from(broken.into_inner() > 0))
}

fn simulate(seed: u64) -> Result<remuster_sim::Tally, String> {
    remuster_sim::simulate_slurm(seed)?;
    remuster_sim::simulate_takeovers(seed)?;
    remuster_sim::simulate(seed)
}
