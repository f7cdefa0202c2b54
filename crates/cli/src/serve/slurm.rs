//! `remuster server --backend slurm`

use std::process::ExitCode;

use remuster_formats::job::Target;
use remuster_launcher::process::runtime;
use remuster_launcher::slurm::dispatch::prepare_home;
use remuster_launcher::slurm::server::Handler;
use remuster_launcher::{Error, Result};
use remuster_store::Home;
use remuster_web::api::Api;

use super::Common;
use crate::access;
use crate::args::slurm::Args;
use crate::run::Flags;

pub(super) fn main(
    args: Args,
    home: &Home,
    common: impl FnOnce() -> Result<Common>,
) -> Result<ExitCode> {
    prepare_home(home)?;
    let Common { front, database, mode, log_bytes_max, .. } = common()?;
    let defaults = Flags::plain("job.yaml".into());
    let flags = Flags {
        slurm: args,
        log_limit: log_bytes_max,
        home_log_limit: mode.log_bytes_max,
        ..defaults
    };
    let template = flags.to_spec()?;

    runtime(c"remuster-server")?.block_on(async {
        let stop = super::stopping()?;
        let unusable = |error| Error::home(home, error);
        let (handler, handle) = Handler::open(mode, home, database, template).map_err(unusable)?;
        let mut api = Api::new(handle, None, home.clone(), &[&front.token], access::owner())
            .map_err(unusable)?;
        api.target = Target::Slurm;
        let _claim = front.serve(api, async {}, |url| format!("listening on {url}, for Slurm"))?;
        handler.run(stop).await;
        Ok(ExitCode::SUCCESS)
    })
}
