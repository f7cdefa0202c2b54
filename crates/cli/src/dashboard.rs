//! `remuster dashboard`

use std::net::SocketAddr;
use std::process::ExitCode;

use remuster_store::Database;

use crate::access::{LoneDashboard, link};
use crate::args::values;
use crate::client::Server;
use crate::display::print_lines;
use remuster_launcher::{Error, Result, say};

#[derive(clap::Args)]
pub struct Args {
    /// Serve it here, even if a server runs [default: 127.0.0.1:7410, or a free port]
    #[arg(long, value_name = "ADDR", value_parser = values::address)]
    listen: Option<SocketAddr>,
    #[command(flatten)]
    server: Server,
}

pub fn main(args: &Args) -> Result<ExitCode> {
    if let Some(client) = args.listen.is_none().then(|| args.server.any()).transpose()?.flatten() {
        let (url, tunnel) = client.for_browser();
        print_lines(&[link(&url, &client.dashboard_key()?)])?;
        tunnel.inspect(|command| say(&format!("It works while this runs: {command}")));
        return Ok(ExitCode::SUCCESS);
    }
    let home = remuster_launcher::home()?;
    Database::open(&home).map_err(|error| Error::home(&home, error))?;
    remuster_agent::descriptors::raise_limit();
    let dashboard = LoneDashboard::open(args.listen, &home)?;
    print_lines(std::slice::from_ref(&dashboard.link))?;
    say(&format!("Showing the jobs in {}, until Ctrl-C.", home.path().display()));
    remuster_launcher::process::runtime(c"remuster")?.block_on(dashboard.serve())?;
    Ok(ExitCode::SUCCESS)
}
