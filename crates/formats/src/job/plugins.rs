//! Volcano's plugins, and their flags.

use std::time::Duration;

use remuster_core::model::manifest::{
    Hcclrank, Mpi, Plugins, Pytorch, Ray, Ssh, Svc, Task, Tensorflow,
};

use super::shape;
use super::spec::Context;
use crate::wording::{quoted, suggest};
use crate::yaml::{Field, boolean, whole};

const SWITCHES: [&str; 4] = [
    "publish-not-ready-addresses",
    "disable-network-policy",
    "inject-hosts-env",
    "wait-master-enabled",
];
const SSH: [&str; 4] = ["ssh-key-file-path", "ssh-private-key", "ssh-public-key", "ssh-port"];
const PYTORCH: [&str; 6] =
    ["master", "worker", "port", "wait-master-enabled", "wait-master-timeout", "wait-master-image"];
const RAY: [&str; 7] =
    ["head", "headContainer", "worker", "workerContainer", "port", "dashboardPort", "clientPort"];

pub fn read(job: &mut Context, tasks: &[Task]) -> Plugins {
    let all = shape::only(job.spec.get("plugins"), shape::PLUGINS);
    let flags = |name, known: &[&str]| all.find(name).map(|field| Flags::read(field, known));
    let lacks = |name: &str| !tasks.is_empty() && tasks.iter().all(|task| task.name != name);
    let no_master = |flags: &Flags, master: &str| {
        let hint = "name the master task with --master=NAME";
        flags.field.problem(format!("the job has no task named {}", quoted(master)), hint)
    };

    let pytorch = flags("pytorch", &PYTORCH).map(|flags| {
        let seconds = flags.parse("wait-master-timeout", |text| whole(text, 0..=u32::MAX));
        let wait = Duration::from_secs(seconds.unwrap_or(300).into());
        let master = flags.task("master");
        if lacks(&master) {
            all.report.warn(no_master(&flags, &master));
        }
        Pytorch {
            master,
            worker: flags.task("worker"),
            port: flags.port("port", 23456),
            wait_for_master: flags.switch("wait-master-enabled", false).then_some(wait),
        }
    });
    let mpi = flags("mpi", &["master", "worker", "port"]).map(|flags| {
        let port = Some(flags.port("port", 22));
        let master = flags.task("master");
        if lacks(&master) {
            all.report.error(no_master(&flags, &master));
        }
        job.notes.ignore_even_empty("the ssh keys of the mpi plugin", flags.field);
        Mpi { port, master, worker: flags.task("worker") }
    });
    let tensorflow =
        flags("tensorflow", &["ps", "worker", "chief", "evaluator", "port"]).map(|flags| {
            Tensorflow {
                ps: flags.task("ps"),
                worker: flags.task("worker"),
                chief: flags.task("chief"),
                evaluator: flags.task("evaluator"),
                port: flags.port("port", 2222),
            }
        });
    let no_flags = || Flags { field: all, given: Vec::new() };
    let ssh = flags("ssh", &SSH).or_else(|| mpi.as_ref().map(|_| no_flags())).map(|flags| Ssh {
        directory: flags.text("ssh-key-file-path").unwrap_or_else(|| "/root/.ssh".into()),
        port: flags.port("ssh-port", 22),
        keys: flags.text("ssh-private-key").zip(flags.text("ssh-public-key")),
    });
    let loosely = |name, known: &[&str]| all.find(name).map(|field| Flags::loosely(field, known));
    let ray = loosely("ray", &RAY).map(|flags| {
        let role = |role: &str| {
            (flags.task(role), flags.text(&format!("{role}Container")).unwrap_or(role.into()))
        };
        Ray {
            head: role("head"),
            worker: role("worker"),
            port: flags.port("port", 6379),
            dashboard_port: flags.port("dashboardPort", 8265),
            client_port: flags.port("clientPort", 10_001),
        }
    });
    let hcclrank = loosely("hcclrank", &["master", "worker"])
        .map(|flags| Hcclrank { master: flags.task("master"), worker: flags.task("worker") });
    let idle =
        [("ssh", "the ssh plugin"), ("ray", "the ray plugin"), ("hcclrank", "the hcclrank plugin")];
    for (name, label) in idle {
        if let Some(field) = all.find(name) {
            job.notes.ignore_even_empty(label, field);
        }
    }

    let implied = all.keys().any(|name| matches!(name, "pytorch" | "mpi" | "tensorflow" | "ray"));
    let svc = flags("svc", &SWITCHES[..3]).or_else(|| implied.then(no_flags)).map(|flags| Svc {
        inject_hosts_env: flags.switch("inject-hosts-env", true),
        publish_not_ready_addresses: flags.switch("publish-not-ready-addresses", false),
        disable_network_policy: flags.switch("disable-network-policy", false),
    });
    Plugins { env: all.find("env").is_some(), svc, pytorch, mpi, tensorflow, ssh, ray, hcclrank }
}

/// Arguments as Go's `flag` package reads them: `--name=value`, `-name value` or `--switch`.
struct Flags<'a> {
    field: Field<'a>,
    given: Vec<(&'a str, &'a str, Field<'a>)>,
}

impl<'a> Flags<'a> {
    fn read(field: Field<'a>, known: &[&str]) -> Flags<'a> {
        Flags::read_with(field, known, |item, name| {
            item.unknown("flag", name, known.iter().copied())
        })
    }

    /// Like `read`, but only warns of unknown flags, for the plugins to which Volcano is still adding some.
    fn loosely(field: Field<'a>, known: &[&str]) -> Flags<'a> {
        Flags::read_with(field, known, |item, name| {
            item.warn(
                format!("the flag {} has no effect", quoted(name)),
                suggest(name, known.iter().copied()),
            )
        })
    }

    fn read_with(field: Field<'a>, known: &[&str], unknown: impl Fn(Field, &str)) -> Flags<'a> {
        let mut given = Vec::new();
        // `ssh: {}` is a common way to write that there are no flags.
        let items = if field.is_empty() { Vec::new() } else { field.one_or_more() };
        let mut items = items.into_iter();
        while let Some(item) = items.next() {
            let Some(text) = item.filled() else { continue };
            let flag = text.trim().trim_start_matches('-');
            let (name, value) = match flag.split_once('=') {
                Some((name, value)) => (name, Some(value)),
                None if SWITCHES.contains(&flag) => (flag, Some("true")),
                None => (flag, items.next().and_then(Field::text)),
            };
            match value {
                _ if !known.contains(&name) => unknown(item, name),
                Some(value) => given.push((name, value, item)),
                None => item.error("this flag has no value", format!("write --{name}=VALUE")),
            }
        }
        Flags { field, given }
    }

    fn parse<T>(&self, name: &str, read: impl Fn(&str) -> Result<T, String>) -> Option<T> {
        let &(_, value, item) = self.given.iter().rfind(|(given, ..)| *given == name)?;
        let refuse =
            |hint| item.error(format!("{} is not valid for --{name}", quoted(value)), hint);
        read(value).map_err(refuse).ok()
    }

    fn text(&self, name: &str) -> Option<String> {
        self.parse(name, |text| Ok(text.to_owned()))
    }

    /// The task that has a role, which by default is the one named for it.
    fn task(&self, role: &str) -> String {
        self.text(role).unwrap_or_else(|| role.to_owned())
    }

    fn port(&self, name: &str, default: u16) -> u16 {
        self.parse(name, |text| whole(text, 1..=u16::MAX)).unwrap_or(default)
    }

    fn switch(&self, name: &str, default: bool) -> bool {
        let read = |text: &str| match text {
            "1" | "t" | "T" => Ok(true),
            "0" | "f" | "F" => Ok(false),
            _ => boolean(text).ok_or_else(|| suggest(text, ["true", "false"].into_iter())),
        };
        self.parse(name, read).unwrap_or(default)
    }
}
