//! Arithmetic on resources.

use std::ops::{AddAssign, SubAssign};
use std::sync::Arc;

use remuster_core::model::resources::{Amount, CPU, GPU, MEMORY, Resources};

use crate::constraints::AntiAffinity;

/// GPUs come first, so that the derived order puts what is hardest to place last.
const COMMON: [&str; 3] = [GPU, CPU, MEMORY];

/// Amounts of resources. They are signed, since a node can be overcommitted. No sum of 64-bit inputs that
/// fits in memory can reach 128 bits, so whatever is added can be subtracted again exactly.
///
/// An [`AntiAffinity`] is counted here too, as `+NAME` for having a tag and `-NAME` for avoiding it, so that
/// reservations and preemption see it. No node offers these, so their use shows as a negative free amount.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Amounts {
    common: [i128; 3],
    /// The other resources, sorted and without zeros. This is usually empty, so a clone allocates nothing.
    others: Vec<(Arc<str>, i128)>,
}

fn clamp(amount: i128) -> u64 {
    u64::try_from(amount.max(0)).unwrap_or(u64::MAX)
}

fn is_anti_affinity(name: &str) -> bool {
    name.starts_with(['+', '-'])
}

fn clash(one: &str, other: &str) -> bool {
    is_anti_affinity(one) && is_anti_affinity(other) && one != other && one[1..] == other[1..]
}

/// An amount that can be displayed in a sentence.
pub fn amount(name: &str, amount: i128) -> Amount<'_> {
    Amount(name, clamp(amount))
}

/// `part / whole` in billionths, which unlike a float has a total order.
pub fn ratio(part: i128, whole: i128) -> i64 {
    (clamp(part) as f64 / clamp(whole).max(1) as f64 * 1e9) as i64
}

impl Amounts {
    pub fn get(&self, name: &str) -> i128 {
        match name {
            GPU => self.common[0],
            CPU => self.common[1],
            MEMORY => self.common[2],
            _ => self.others.iter().find(|(other, _)| **other == *name).map_or(0, |(_, n)| *n),
        }
    }

    pub fn gpus(&self) -> i128 {
        self.common[0]
    }

    pub fn with_gpus(mut self, gpus: i128) -> Amounts {
        self.common[0] = gpus;
        self
    }

    /// Returns these amounts with their anti-affinity replaced by `anti_affinity`.
    pub fn with_anti_affinity(mut self, anti_affinity: &AntiAffinity) -> Amounts {
        self.others.retain(|(name, _)| !is_anti_affinity(name));
        for (sign, names) in [('+', &anti_affinity.tags), ('-', &anti_affinity.avoids)] {
            self.others.extend(names.iter().map(|name| (format!("{sign}{name}").into(), 1)));
        }
        self.others.sort();
        self
    }

    fn other_resources(&self) -> impl Iterator<Item = (&str, i128)> {
        self.others
            .iter()
            .map(|(name, amount)| (&**name, *amount))
            .filter(|(n, _)| !is_anti_affinity(n))
    }

    /// The resources whose amounts are above zero.
    pub fn iter(&self) -> impl Iterator<Item = (&str, i128)> {
        let all = COMMON.into_iter().zip(self.common).chain(self.other_resources());
        all.filter(|(_, amount)| *amount > 0)
    }

    /// The amounts of GPUs, CPU and memory alone, which is what the node indexes use.
    pub fn outline(&self) -> [u64; 3] {
        self.common.map(clamp)
    }

    /// Whether `need` fits in these amounts. A negative amount of a resource that it does not use is no
    /// obstacle.
    pub fn covers(&self, need: &Amounts) -> bool {
        self.common.iter().zip(&need.common).all(|(have, need)| *need <= 0 || have >= need)
            && need.others.iter().all(|(name, need)| match is_anti_affinity(name) {
                true => !self.others.iter().any(|(own, left)| *left < 0 && clash(own, name)),
                false => self.get(name) >= *need,
            })
    }

    /// How many times `need` fits in these amounts.
    pub fn count(&self, need: &Amounts) -> usize {
        let counts = need.iter().map(|(name, need)| clamp(self.get(name)) / clamp(need));
        let count = counts.min().and_then(|count| count.try_into().ok()).unwrap_or(usize::MAX);
        let names = || need.others.iter().map(|(name, _)| &**name);
        match names().any(is_anti_affinity) {
            true if !self.covers(need) => 0,
            true if names().any(|one| names().any(|other| clash(one, other))) => count.min(1),
            _ => count,
        }
    }

    #[inline]
    pub fn add_times(&mut self, other: &Amounts, times: i128) {
        for (own, other) in self.common.iter_mut().zip(other.common) {
            *own += other * times;
        }
        if !other.others.is_empty() {
            self.add_others(other, times);
        }
    }

    fn add_others(&mut self, other: &Amounts, times: i128) {
        for (name, amount) in &other.others {
            let amount = amount * times;
            match self.others.binary_search_by(|(own, _)| own.cmp(name)) {
                Ok(at) => self.others[at].1 += amount,
                Err(at) => self.others.insert(at, (name.clone(), amount)),
            }
        }
        self.others.retain(|(_, amount)| *amount != 0);
    }

    pub fn minus(&self, other: &Amounts) -> Amounts {
        let mut rest = self.clone();
        rest -= other;
        rest
    }

    /// Keeps only the resources of which `other` has some.
    pub fn limited_to(mut self, other: &Amounts) -> Amounts {
        self.common =
            std::array::from_fn(|at| if other.common[at] > 0 { self.common[at] } else { 0 });
        self.others.retain(|(name, _)| other.get(name) > 0);
        self
    }

    pub fn without_debts(&self) -> Amounts {
        let others = self.others.iter().filter(|(_, amount)| *amount > 0).cloned().collect();
        Amounts { common: self.common.map(|amount| amount.max(0)), others }
    }

    /// The largest share of `whole` that this has of any resource.
    pub fn share_of(&self, whole: &Amounts) -> i64 {
        let common = self.common.into_iter().zip(whole.common);
        let others = self.other_resources().map(|(name, amount)| (amount, whole.get(name)));
        let parts = common.chain(others).filter(|(part, _)| *part > 0);
        parts.map(|(part, whole)| ratio(part, whole)).max().unwrap_or(0)
    }

    pub fn to_resources(&self) -> Resources {
        Resources(self.iter().map(|(name, amount)| (name.to_owned(), clamp(amount))).collect())
    }
}

impl From<&Resources> for Amounts {
    fn from(resources: &Resources) -> Amounts {
        let mut amounts = Amounts::default();
        for (name, amount) in resources.iter().filter(|(_, amount)| *amount > 0) {
            match COMMON.iter().position(|common| *common == name) {
                Some(at) => amounts.common[at] = amount.into(),
                None => amounts.others.push((name.into(), amount.into())),
            }
        }
        amounts
    }
}

impl AddAssign<&Amounts> for Amounts {
    fn add_assign(&mut self, other: &Amounts) {
        self.add_times(other, 1);
    }
}

impl SubAssign<&Amounts> for Amounts {
    fn sub_assign(&mut self, other: &Amounts) {
        self.add_times(other, -1);
    }
}
