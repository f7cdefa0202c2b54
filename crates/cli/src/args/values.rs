//! Parsers for flag values. Each error says how to write a good one.

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::time::Duration;

use remuster_core::Signal;
use remuster_core::model::launch::{NodeRange, NumaBinding, RankCount, Selection};
use remuster_core::model::record::Strategy;
use remuster_core::model::spec::OnSick;
use remuster_formats::job::PROCESSES_MAX;
use remuster_formats::quantity;

const NAME_CHARS_MAX: usize = 128;
const LOG_BYTES_MIN: u64 = 64 << 10;

/// One value that holds several, which clap must not take for a repeated flag.
pub type List<T> = Box<[T]>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Deadline {
    After(Duration),
    Off,
}

pub fn name(text: &str) -> Result<String, String> {
    let fits = !text.trim().is_empty()
        && text.chars().count() <= NAME_CHARS_MAX
        && !text.contains(char::is_control);
    fits.then(|| text.to_owned())
        .ok_or_else(|| format!("write 1 to {NAME_CHARS_MAX} characters on one line"))
}

pub fn modules(text: &str) -> Result<List<String>, String> {
    let is_word =
        |word: &str| !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || c == '_');
    let module = |name: &str| match name.split('.').all(is_word) {
        true => Ok(name.to_owned()),
        false => {
            Err(format!("`{name}` is not a module's name; write them as in torch,numpy.random"))
        }
    };
    text.split(',').map(str::trim).filter(|name| !name.is_empty()).map(module).collect()
}

pub fn words(text: &str) -> Result<List<String>, String> {
    quantity::words(text).map(Vec::into)
}

pub fn pod(text: &str) -> Result<(String, String), String> {
    let (job, launcher) = text.split_once('/').ok_or("write JOB/LAUNCHER")?;
    Ok((job.to_owned(), launcher.to_owned()))
}

pub fn count(text: &str) -> Result<u32, String> {
    text.trim().parse().map_err(|_| "write a whole number, 0 or more".into())
}

pub fn rank_count(text: &str) -> Result<RankCount, String> {
    match (text, count(text)) {
        (_, Ok(count @ 1..=PROCESSES_MAX)) => Ok(RankCount::Exactly(count)),
        ("cpu", _) => Ok(RankCount::Cpus),
        ("auto" | "gpu" | "xpu", _) => Ok(RankCount::Devices(text.to_owned())),
        _ => Err(format!("write a number from 1 to {PROCESSES_MAX}, or auto, cpu, gpu or xpu")),
    }
}

pub fn node_range(text: &str) -> Result<NodeRange, String> {
    let (min, max) = text.split_once(':').unwrap_or((text, text));
    match (count(min), count(max)) {
        (Ok(min), Ok(max)) if 0 < min && min <= max => Ok(NodeRange { min, max }),
        _ => Err("write N or MIN:MAX, where 1 <= MIN <= MAX".into()),
    }
}

pub fn strategies(text: &str) -> Result<List<Strategy>, String> {
    let advice = || format!("choose from {}", Strategy::ALL.map(Strategy::name).join(", "));
    let strategy = |name: &str| {
        Strategy::named(&name.to_ascii_lowercase().replace('_', "-"))
            .ok_or_else(|| format!("`{name}` is not a strategy; {}", advice()))
    };
    let names = text.split(',').map(str::trim).filter(|name| !name.is_empty());
    let list: List<Strategy> = names.map(strategy).collect::<Result<_, _>>()?;
    if list.is_empty() { Err(advice()) } else { Ok(list) }
}

pub fn on_sick(text: &str) -> Result<OnSick, String> {
    match &*text.replace('_', "-") {
        "hot-switch" => Ok(OnSick::HotSwitch),
        "ignore" => Ok(OnSick::Ignore),
        "save-and-exit" => Ok(OnSick::SaveAndExit),
        _ => Err("write hot-switch, ignore or save-and-exit".into()),
    }
}

pub fn numa_binding(text: &str) -> Result<NumaBinding, String> {
    match text {
        "node" => Ok(NumaBinding::Node),
        "socket" => Ok(NumaBinding::Socket),
        "exclusive" => Ok(NumaBinding::Exclusive),
        "core-complex" => Ok(NumaBinding::CoreComplex),
        _ => Err("write node, socket, exclusive or core-complex".into()),
    }
}

pub fn deadline(text: &str) -> Result<Deadline, String> {
    match text {
        "off" => Ok(Deadline::Off),
        _ => quantity::positive_duration(text)
            .map(Deadline::After)
            .map_err(|advice| format!("{advice}, or off")),
    }
}

pub fn log_size(text: &str) -> Result<u64, String> {
    Some(quantity::size(text)?)
        .filter(|&bytes| bytes >= LOG_BYTES_MIN)
        .ok_or_else(|| "the least is 64KiB".into())
}

fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').filter(|item| !item.trim().is_empty())
}

pub fn signals(text: &str) -> Result<List<Signal>, String> {
    // Other signals cannot be caught, or remuster needs them for itself.
    const CAN_END: [&str; 8] =
        ["SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU"];
    let check = |signal: Signal| match CAN_END.contains(&signal.to_string().as_str()) {
        true => Ok(signal),
        false => Err(format!("{signal} cannot end a job; choose from {}", CAN_END.join(", "))),
    };
    items(text).map(|item| item.parse().and_then(check)).collect()
}

pub fn ranks(text: &str) -> Result<List<u32>, String> {
    items(text)
        .map(count)
        .collect::<Result<_, _>>()
        .map_err(|_| "write ranks with commas, as in 0,1,2".into())
}

/// Splits a list at commas. A doubled comma stands for a literal one.
pub fn filters(text: &str) -> Result<List<String>, String> {
    Ok(text
        .replace(",,", "\0")
        .split(',')
        .filter(|item| !item.is_empty())
        .map(|item| item.replace('\0', ","))
        .collect())
}

pub fn selection(text: &str) -> Result<Selection, String> {
    let bits = |text: &str| text.parse().ok().filter(|&bits: &u8| bits <= 3);
    let by_rank = || {
        let pair = |item: &str| {
            item.split_once(':')
                .and_then(|(rank, streams)| Some((rank.parse().ok()?, bits(streams)?)))
        };
        text.split(',').map(pair).collect::<Option<_>>().map(Selection::ByRank)
    };
    let advice =
        "write 0 (none), 1 (stdout), 2 (stderr) or 3 (both), or choose by rank, as in 0:1,1:3";
    bits(text).map(Selection::All).or_else(by_rank).ok_or_else(|| advice.into())
}

pub fn address(text: &str) -> Result<SocketAddr, String> {
    let found = match text.trim_start_matches(':').parse() {
        Ok(port) => Some((Ipv4Addr::LOCALHOST, port).into()),
        Err(_) => text.to_socket_addrs().ok().and_then(|all| all.min_by_key(SocketAddr::is_ipv6)),
    };
    found.ok_or_else(|| "write HOST:PORT, such as 127.0.0.1:7411".into())
}
