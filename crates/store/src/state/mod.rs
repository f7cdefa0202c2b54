//! The stored state of a live job, from which a controller takes it up again.
//!
//! The core's `stored!` tables define the current format. A state of an earlier format is migrated as
//! JSON, one version at a time, whenever it is read. It is not rewritten until its job changes,
//! because an earlier remuster may still be running that job.

mod format_1;

use std::borrow::Cow;

use remuster_core::{ForeignJob, Job, LaunchedJob};
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;
use serde_json::value::RawValue;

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
        #[derive(Deserialize)]
        struct Envelope<'a> {
            format: Option<u64>,
            #[serde(borrow)]
            job: Option<&'a RawValue>,
        }
        // A server that starts reads every live job, and going through `Value` would double that time.
        let stored = Box::<RawValue>::deserialize(deserializer)?;
        let read = || match serde_json::from_str(stored.get())? {
            Envelope { format: Some(FORMAT), job } => {
                serde_json::from_str(job.unwrap_or(RawValue::NULL).get())
            }
            Envelope { format: None, .. } => {
                serde_json::from_value(T::from_format_1(serde_json::from_str(stored.get())?))
            }
            Envelope { format: Some(later), .. } => {
                Err(Error::custom(format!("its format is version {later}")))
            }
        };
        read().map(Versioned).map_err(Error::custom)
    }
}
