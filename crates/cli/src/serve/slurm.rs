//! `remuster server --backend slurm`

use std::ffi::OsString;
use std::process::ExitCode;

use remuster_controller::server::http::Api;
use remuster_core::LaunchedJob;
use remuster_core::model::manifest::Manifest;
use remuster_core::model::record::Report;
use remuster_formats::job::Target;
use remuster_slurm::dispatch::Request;
use remuster_slurm::files::Invocation;
use remuster_slurm::server::Desk;
use remuster_store::Home;

use super::Common;
use crate::batch;
use crate::error::{Error, Result};
use crate::internal::runtime;
use crate::run::Identity;
use crate::slurm::{self, Args};

pub(super) fn main(
    args: Args,
    home: &Home,
    common: impl FnOnce() -> Result<Common>,
) -> Result<ExitCode> {
    slurm::dispatch::prepare_home(home)?;
    let Common { front, database, mode, log_bytes_max, .. } = common()?;
    let limits = [
        format!("--log-limit={log_bytes_max}"),
        format!("--home-log-limit={}", mode.log_bytes_max),
    ];
    let words = ["run", &limits[0], &limits[1], "job.yaml"];
    let jobs = Jobs { home: home.clone(), args, arguments: words.map(OsString::from).into() };
    let prepare = Box::new(move |manifest, directory: Option<&str>, earlier| {
        jobs.prepare(manifest, directory, earlier).map_err(Error::into_refusal)
    });

    runtime(c"remuster-server")?.block_on(async {
        let stop = super::stopping()?;
        let (desk, handle) =
            Desk::open(mode, home, database, prepare).map_err(|error| Error::home(home, error))?;
        let api = Api::new(handle, None, home.clone(), &[&front.token], super::token::owner());
        let mut api = api.map_err(|error| Error::home(home, error))?;
        api.target = Target::Slurm;
        let _claim = front.serve(api, async {}, |url| format!("listening on {url}, for Slurm"))?;
        desk.run(stop).await;
        Ok(ExitCode::SUCCESS)
    })
}

/// Each runs as if `remuster run --backend slurm` had been given its file.
struct Jobs {
    home: Home,
    args: Args,
    arguments: Vec<OsString>,
}

impl Jobs {
    fn prepare(
        &self,
        manifest: Manifest,
        directory: Option<&str>,
        earlier: Option<Report>,
    ) -> Result<(LaunchedJob, Request)> {
        let place = directory.map_or_else(std::env::current_dir, |own| Ok(own.into()))?;
        if !place.is_dir() {
            return Err(Error::input(
                format!("there is no directory {}", place.display()),
                "create it, or name another",
            ));
        }
        let invocation = Invocation {
            arguments: self.arguments.clone(),
            directory: place.into(),
            manifest: Some(manifest),
        };
        let mut flags = slurm::flags_of(&invocation)?;
        flags.slurm = self.args.clone();
        let identity = earlier.map_or_else(|| Identity::new(&flags), Identity::resuming);
        let prepare = || {
            let tasks = batch::Source::read_in(&flags, directory)?;
            tasks.map(|tasks| tasks.store_as(&self.home, &identity.uid)).transpose()?;
            slurm::request::prepare(&flags, &self.home, &identity, invocation)
        };
        let (job, request) =
            prepare().inspect_err(|_| identity.discard_unless_recorded(&self.home))?;
        Ok((job, Request { served: true, ..request }))
    }
}
