//! The stored state of a live job, from which a controller takes it up again.
//!
//! The core's `stored!` tables define the current format. A state of an earlier format is migrated as
//! JSON, one version at a time, whenever it is read. It is not rewritten until its job changes,
//! because an earlier remuster may still be running that job.

mod format_1;

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;

use remuster_core::{ForeignJob, Job, LaunchedJob};
use serde::de::{DeserializeOwned, Error, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

const FORMAT: u64 = 2;

/// A state machine that has stored formats.
pub trait Migrated: Serialize + DeserializeOwned {
    /// Takes a state of format 1 to format 2.
    fn from_format_1(state: Value) -> Value;
}

impl Migrated for LaunchedJob {
    fn from_format_1(state: Value) -> Value {
        format_1::launched_job(&state)
    }
}

impl Migrated for Job {
    fn from_format_1(state: Value) -> Value {
        format_1::job(&state)
    }
}

impl Migrated for ForeignJob {
    fn from_format_1(state: Value) -> Value {
        format_1::foreign_job(&state)
    }
}

impl<T: Migrated + Clone> Migrated for Cow<'_, T> {
    fn from_format_1(state: Value) -> Value {
        T::from_format_1(state)
    }
}

/// A state with the version of its format. Format 1 had none.
pub struct Versioned<T>(pub T);

impl<T: Serialize> Serialize for Versioned<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Envelope<'a, T> {
            format: u64,
            job: &'a T,
        }
        Envelope { format: FORMAT, job: &self.0 }.serialize(serializer)
    }
}

impl<'de, T: Migrated> Deserialize<'de> for Versioned<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(EnvelopeVisitor(PhantomData)).map(Versioned)
    }
}

struct EnvelopeVisitor<T>(PhantomData<T>);

impl<'de, T: Migrated> Visitor<'de> for EnvelopeVisitor<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a job's state")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<T, A::Error> {
        let (mut job, mut rest) = (None, serde_json::Map::new());
        while let Some(key) = map.next_key::<String>()? {
            // A server that starts reads every live job, and going through `Value` would double that time.
            if key == "job" && rest.get("format").is_some_and(|format| format == FORMAT) {
                job = Some(map.next_value()?);
            } else {
                rest.insert(key, map.next_value()?);
            }
        }
        let state = match (job, rest.remove("format")) {
            (Some(job), _) => return Ok(job),
            (_, None) => T::from_format_1(rest.into()),
            (_, Some(format)) if format == FORMAT => rest.remove("job").unwrap_or_default(),
            (_, Some(later)) => {
                return Err(Error::custom(format!("its format is version {later}")));
            }
        };
        serde_json::from_value(state).map_err(Error::custom)
    }
}
