//! `remuster cancel`. For a job of this home, it works even if the server is frozen or stopped.

use std::process::ExitCode;

use remuster_controller::questions::{Answer, Question, ask_in_home};
use remuster_controller::server::api::{Explanation, Refusal};
use remuster_core::model::record::{Phase, Summary};
use remuster_slurm::dispatch::State;
use remuster_store::{Database, Home};

use crate::client::job_path;
use crate::submit::{Target, command, show};
use remuster_launcher::slurm;
use remuster_launcher::{Error, Result, say};

pub fn main(target: &Target) -> Result<ExitCode> {
    let ask_server = || command("cancel", target, Vec::new());
    let home = remuster_launcher::home().ok().filter(|_| matches!(target.server.named(), Ok(None)));
    let Some(home) = home else { return ask_server() };
    let user = crate::access::owner().user;
    let has_server = home.server_url().is_some();
    if let Some(job) = slurm::dispatch::cancel(&home, &target.name, &user, has_server)? {
        return show(target, &Explanation::of(&job));
    }
    let unusable = |error| Error::home(&home, error);
    let unknown = || match target.server.any()? {
        Some(_) => ask_server(),
        None => Err(Error::input(
            format!("there is no job named `{}` in {}", target.name, home.path().display()),
            "`remuster jobs` lists the jobs, and --server names a server",
        )),
    };
    let Some(database) = Database::open_existing(&home).map_err(unusable)? else {
        return unknown();
    };
    let job = match database.find(&target.name).map_err(unusable)? {
        None => return unknown(),
        Some(job) if job.mirrored => return ask_server(),
        // It belongs to a `remuster run` or a `remuster batch`.
        Some(job) if !job.served => return cancel_in_foreground(&home, target, job.summary, user),
        Some(job) if !job.summary.phase.is_final() => job.summary,
        _ => return ask_server(),
    };
    if let Some(client) = target.server.any()? {
        match client.impatient().post(&job_path(&job.uid, "/cancel"), Vec::new()) {
            Err(Error::Refused(refusal)) if refusal.status == Refusal::UNAVAILABLE => {}
            answer => return show(target, &answer?),
        }
    }
    if State::read(&home, &job.uid)?.is_some() {
        return match slurm::dispatch::cancel(&home, &job.uid, &user, false)? {
            Some(job) => show(target, &Explanation::of(&job)),
            None => ask_server(),
        };
    }
    // The request is stored first, so that no server mistakes the end of the pods for a fault.
    database.leave_cancellation(&job.uid, &user).map_err(|error| Error::home(&home, error))?;
    remuster_launcher::process::runtime(c"remuster")?
        .block_on(remuster_local::stop_pods(&home.pods(), &job.uid))?;
    say(
        "No server answers, so the job's pods have been told to stop. The server records that when it is back.",
    );
    show(target, &Explanation::of(&Summary { phase: Phase::Terminating, reason: None, ..job }))
}

fn cancel_in_foreground(
    home: &Home,
    target: &Target,
    job: Summary,
    user: String,
) -> Result<ExitCode> {
    if job.phase.has_ended() {
        let cause = format!("`{}` is {} already", job.name, job.phase);
        return Err(Error::input(cause, "`remuster jobs` lists the others"));
    }
    let phase = match ask_in_home(home, &job, &Question::Cancel { user }).map_err(Error::from)? {
        Answer::Status(status) => status.phase,
        _ => job.phase,
    };
    show(target, &Explanation::of(&Summary { phase, reason: None, ..job }))
}
