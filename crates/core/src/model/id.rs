//! The ids of jobs and pods. Those of nodes and generations are beside the node's status.

use std::borrow::Borrow;
use std::fmt;
use std::ops::Deref;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// The unique id of a job or, on Kubernetes, of any object. Unlike a name, it is never used again.
#[derive(
    Clone,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    schemars::JsonSchema,
)]
#[serde(transparent)]
#[schemars(inline)]
pub struct Uid(String);

impl Uid {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl Deref for Uid {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl Borrow<str> for Uid {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl From<String> for Uid {
    fn from(text: String) -> Uid {
        Uid(text)
    }
}

impl From<&str> for Uid {
    fn from(text: &str) -> Uid {
        Uid(text.to_owned())
    }
}

impl From<Uid> for String {
    fn from(uid: Uid) -> String {
        uid.0
    }
}

impl From<&Uid> for Arc<str> {
    fn from(uid: &Uid) -> Arc<str> {
        uid.as_str().into()
    }
}

/// A job's directories are named after its UID.
impl AsRef<Path> for Uid {
    fn as_ref(&self) -> &Path {
        self.0.as_ref()
    }
}

impl fmt::Display for Uid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl fmt::Debug for Uid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.0, f)
    }
}

/// Tells the pods of one job apart. They are counted from 1, in the order of their creation.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct PodSerial(pub u32);

impl fmt::Display for PodSerial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

impl std::str::FromStr for PodSerial {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<PodSerial, Self::Err> {
        text.parse().map(PodSerial)
    }
}
