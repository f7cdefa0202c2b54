//! How people reach a server or a dashboard: its port, its token, and the link that opens it.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::process::Command;

use remuster_launcher::{Error, Result, fresh_secret, say};
use remuster_protocol::accept::listen;
use remuster_store::{Home, Principal};
use remuster_web::api::{Keys, dashboard_key};
use remuster_web::dashboard::Dashboard;

const DASHBOARD_PORT_DEFAULT: u16 = 7410;
const TOKEN_CHARS_MIN: usize = 16;

/// Binds the `wanted` address. By default it binds the `usual` port on loopback, or a free one if that is
/// taken.
pub fn bind(wanted: Option<SocketAddr>, usual: u16) -> Result<TcpListener> {
    let address = wanted.unwrap_or((Ipv4Addr::LOCALHOST, usual).into());
    let bound = match listen(address) {
        Err(error) if wanted.is_none() && error.kind() == ErrorKind::AddrInUse => {
            TcpListener::bind((address.ip(), 0))
        }
        bound => bound,
    };
    bound.map_err(|error| {
        Error::input(format!("cannot listen on {address}: {error}"), "choose another --listen")
    })
}

/// The link that opens the dashboard. A browser sends nothing that follows `#`, so no proxy logs the key.
pub fn link(url: &str, key: &str) -> String {
    format!("{}/#key={key}", url.trim_end_matches('/'))
}

/// A dashboard that runs without a server.
pub struct LoneDashboard {
    /// The link's key is valid only while this process runs, since a job's output is seldom kept secret.
    pub link: String,
    keys: Keys,
    listener: TcpListener,
    home: Home,
}

impl LoneDashboard {
    pub fn open(address: Option<SocketAddr>, home: &Home) -> Result<LoneDashboard> {
        let listener = bind(address, DASHBOARD_PORT_DEFAULT)?;
        let (address, fresh) = (listener.local_addr()?, fresh_secret());
        if !address.ip().is_loopback() {
            say(
                "remuster: WARNING: the dashboard is not encrypted; keep it to a network that you trust",
            );
        }
        let url = match address.ip().is_unspecified() {
            true => format!("http://{}:{}", remuster_store::host_name(), address.port()),
            false => format!("http://{address}"),
        };
        let keys = Keys::new(&[&fresh, &token_of(home)?], owner(), None);
        Ok(LoneDashboard {
            link: link(&url, &dashboard_key(&fresh)),
            keys,
            listener,
            home: home.clone(),
        })
    }

    pub async fn serve(self) -> io::Result<()> {
        Dashboard::new(self.home, None, None).serve(self.keys, self.listener).await
    }
}

/// The token of the user who runs the server, made on first use.
pub fn token_of(home: &Home) -> Result<String> {
    let path = home.token_path();
    let text = home.secret(&path, &fresh_secret()).map_err(|error| Error::home(home, error))?;
    let token = remuster_formats::secret(&text);
    if token.len() < TOKEN_CHARS_MIN {
        let cause =
            format!("the token in {} is shorter than {TOKEN_CHARS_MIN} characters", path.display());
        return Err(Error::input(cause, "delete the file, and a new one is made"));
    }
    Ok(token)
}

/// The user who runs this process. It asks `id`, which also knows users from LDAP and the like.
pub fn owner() -> Principal {
    let ask = |flag| {
        let output = Command::new("id").arg(flag).output().ok()?;
        Some(String::from_utf8(output.stdout).ok()?.trim().to_owned())
            .filter(|text| !text.is_empty())
    };
    let user = ask("-un").unwrap_or_else(|| rustix::process::geteuid().as_raw().to_string());
    let groups = ask("-Gn").unwrap_or_default().split_whitespace().map(str::to_owned).collect();
    Principal { user, groups, admin: true }
}
