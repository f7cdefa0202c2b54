//! `remuster dashboard`

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::process::ExitCode;

use remuster_controller::dashboard::Dashboard;
use remuster_controller::server::http::{Keys, dashboard_key};
use remuster_store::{Database, Home};

use crate::client::Server;
use crate::error::{self, Error, Result, say};
use crate::read::print_lines;
use crate::run::values;
use crate::serve::{self, token};

const PORT_DEFAULT: u16 = 7410;

#[derive(clap::Args)]
pub struct Args {
    /// Serve it here, even if a server runs [default: 127.0.0.1:7410, or a free port]
    #[arg(long, value_name = "ADDR", value_parser = serve::address)]
    listen: Option<SocketAddr>,
    #[command(flatten)]
    server: Server,
}

pub fn main(args: &Args) -> Result<ExitCode> {
    if let Some(client) = args.listen.is_none().then(|| args.server.any()).transpose()?.flatten() {
        // A link that cannot work is better refused here.
        client.describe()?;
        let (url, tunnel) = client.for_browser();
        print_lines(&[link(&url, client.token())])?;
        tunnel.inspect(|command| say(&format!("It works while this runs: {command}")));
        return Ok(ExitCode::SUCCESS);
    }
    let home = error::home()?;
    Database::open(&home).map_err(|error| Error::home(&home, error))?;
    remuster_agent::descriptors::raise_limit();
    let dashboard = Alone::open(args.listen, &home)?;
    print_lines(std::slice::from_ref(&dashboard.link))?;
    say(&format!("Showing the jobs in {}, until Ctrl-C.", home.path().display()));
    crate::internal::runtime(c"remuster")?.block_on(dashboard.serve())?;
    Ok(ExitCode::SUCCESS)
}

/// A browser sends nothing that follows `#`, so no proxy logs the key.
pub fn link(url: &str, token: &str) -> String {
    format!("{}/#key={}", url.trim_end_matches('/'), dashboard_key(token))
}

/// A dashboard with no server.
pub struct Alone {
    /// Its key is good for this process only, since a job's output is seldom kept secret.
    pub link: String,
    keys: Keys,
    listener: TcpListener,
    home: Home,
}

impl Alone {
    pub fn open(address: Option<SocketAddr>, home: &Home) -> Result<Alone> {
        let listener = serve::bind(address, PORT_DEFAULT)?;
        let (address, fresh) = (listener.local_addr()?, values::fresh_secret());
        if !address.ip().is_loopback() {
            say(
                "remuster: WARNING: the dashboard is not encrypted; keep it to a network that you trust",
            );
        }
        let url = match address.ip().is_unspecified() {
            true => format!("http://{}:{}", remuster_store::host_name(), address.port()),
            false => format!("http://{address}"),
        };
        let keys = Keys::new(&[&fresh, &token::of_home(home)?], token::owner(), None);
        Ok(Alone { link: link(&url, &fresh), keys, listener, home: home.clone() })
    }

    pub async fn serve(self) -> io::Result<()> {
        Dashboard::new(self.home, None, None).serve(self.keys, self.listener).await
    }
}
