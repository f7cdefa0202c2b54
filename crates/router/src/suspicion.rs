//! Keeps a request that crashes instances from crashing them all.
//!
//! Any request that an instance held when it failed (a *fall*) may be the cause, and is a *suspect*. Nearly
//! all are innocent, so they are replayed, but with more caution after each fall.
//!
//! A request that kills mostly does so at once, and is otherwise the last to have come. After a first fall, only
//! those *prime* suspects are kept from the stage's last instance.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use remuster_core::model::id::PodSerial;
use remuster_core::model::service::Blame;
use tokio::time::Instant;

use crate::health::Route;
use crate::instance::Instance;

/// A request that an instance has survived for this long is *settled* there.
pub const SETTLED_AFTER: Duration = Duration::from_secs(1);

/// What has become of one request at one stage.
#[derive(Clone)]
pub struct History {
    pub route: Route,
    pub falls: Vec<Fall>,
    /// How long an unexplained fall keeps the request away from the stage's last instance.
    pub hold: Duration,
    /// The serials of the instance to try next and of the one to avoid.
    pub preferred: Option<PodSerial>,
    pub avoided: Option<PodSerial>,
    /// The instances that have answered 503.
    pub refused_by: Vec<PodSerial>,
}

#[derive(Clone)]
pub struct Fall {
    pub serial: PodSerial,
    pub at: Instant,
    /// Whether this request was the only suspect on that instance.
    pub alone: bool,
    /// When the request was sent, if it was settled at the fall.
    pub settled: Option<Instant>,
    /// The latest of those times among all the instance's requests, which each raise it as they fall.
    pub latest_settled: Rc<Cell<Option<Instant>>>,
}

impl Fall {
    pub fn is_prime(&self) -> bool {
        self.settled.is_none() || self.settled >= self.latest_settled.get()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Caution {
    None,
    /// The request does not go to the last ready instance, if the stage is meant to have others.
    SpareTheLast,
    /// The request also avoids any instance with another suspect, so that a further fall points to it alone.
    Isolate,
    /// The request waits for the controller to say why its last instance failed.
    Wait,
    Guilty,
}

impl History {
    pub fn new(route: Route) -> History {
        let (falls, hold, preferred, avoided, refused_by) = Default::default();
        History { route, falls, hold, preferred, avoided, refused_by }
    }

    pub fn has_just_fallen_on(&self, instance: &Instance) -> bool {
        self.falls
            .iter()
            .any(|fall| fall.serial == instance.target.serial && fall.at.elapsed() < self.hold)
    }

    pub fn may_try(&self, instance: &Instance) -> bool {
        instance.is_ready() && !self.refused_by.contains(&instance.target.serial)
    }

    /// Decides how cautiously to replay the request. `blame` gives the controller's verdict on an instance's
    /// failure.
    pub fn caution(&self, now: Instant, blame: impl Fn(PodSerial) -> Option<Blame>) -> Caution {
        let counted = || self.falls.iter().filter(|f| blame(f.serial) != Some(Blame::Outside));
        let Some(last) = counted().next_back() else { return Caution::None };
        match (counted().count(), blame(last.serial), now < last.at + self.hold) {
            (1, ..) if !last.is_prime() => Caution::None,
            (1, Some(Blame::Own), _) | (1, _, true) => Caution::SpareTheLast,
            (1, ..) => Caution::None,
            (_, None, true) => Caution::Wait,
            (2, Some(Blame::Own), _) if last.alone => Caution::Guilty,
            (2, ..) => Caution::Isolate,
            _ => Caution::Guilty,
        }
    }
}

#[test]
fn care_grows_with_each_fall_that_a_request_may_have_caused() {
    use {Blame::*, Caution::*};
    let (start, hold, unsaid) = (Instant::now(), Duration::from_secs(2), Option::None);
    let (own, unknown, outside) = (Some(Own), Some(Unknown), Some(Outside));
    // Each case has a name, the blames, whether the request was alone, whether the hold is over, and the
    // answer.
    let cases = [
        ("nothing has fallen", &[][..], false, false, None),
        ("a node was lost", &[outside, outside, outside], true, false, None),
        ("just fallen", &[unsaid], false, false, SpareTheLast),
        ("no controller", &[unsaid], false, true, None),
        ("killed a while ago", &[unknown], false, true, None),
        ("crashed a while ago", &[own], false, true, SpareTheLast),
        ("a second fall, unexplained", &[own, unsaid], true, false, Wait),
        ("crashed twice, in company", &[own, own], false, false, Isolate),
        ("crashed twice, alone", &[own, own], true, false, Guilty),
        ("killed twice", &[unknown, unknown], true, false, Isolate),
        ("killed three times", &[unknown, unknown, unknown], true, false, Guilty),
        ("twice, and a node", &[unknown, outside, unknown], true, false, Isolate),
    ];
    for (name, blames, alone, is_late, expected) in cases {
        let falls = (0..blames.len() as u32).map(PodSerial).map(|serial| Fall {
            serial,
            at: start,
            alone,
            settled: Option::None,
            latest_settled: Rc::default(),
        });
        let history = History { falls: falls.collect(), hold, ..History::new(Route(0)) };
        let now = if is_late { start + hold } else { start };
        assert_eq!(history.caution(now, |serial| blames[serial.0 as usize]), expected, "{name}");
    }
}

#[test]
fn only_the_requests_that_came_last_are_kept_from_the_last_instance() {
    let (start, latest_settled) = (Instant::now(), Rc::new(Cell::new(None)));
    let latest = start + SETTLED_AFTER;
    latest_settled.set(Some(latest));
    let cases = [
        (Some(start), Caution::None),
        (Some(latest), Caution::SpareTheLast),
        (None, Caution::SpareTheLast),
    ];
    for (settled, expected) in cases {
        let (serial, latest_settled) = (PodSerial(1), latest_settled.clone());
        let falls = vec![Fall { serial, at: start, alone: false, settled, latest_settled }];
        let history = History { falls, ..History::new(Route(0)) };
        assert_eq!(history.caution(start, |_| Some(Blame::Own)), expected);
    }
}
