//! What a cluster says of its tenants: the quotas that it enforces, and the settings of namespaces.

use std::collections::BTreeMap;

use remuster_core::Time;

use super::Scheduler;
use crate::amounts::Amounts;
use crate::application::AppKey;
use crate::need::{Need, Pod};
use crate::{Namespace, Quota};

#[derive(Debug, Default)]
pub struct Quotas {
    all: BTreeMap<String, Quota>,
    /// What allocations use of each quota.
    charged: BTreeMap<String, Amounts>,
}

/// How a request exceeds a quota.
pub enum Excess<'a> {
    Amount { quota: &'a str, resource: &'a str, need: i128, used: i128, max: i128 },
    Refused(&'a str),
}

impl Quotas {
    /// Counts an allocation with a `sign` of 1, and its release with -1.
    pub fn charge(&mut self, pod: &Pod, sign: i128) {
        for (quota, amounts) in &pod.charges {
            let charged = self.charged.entry(quota.clone()).or_default();
            charged.add_times(&amounts.into(), sign);
            if *charged == Amounts::default() {
                self.charged.remove(quota);
            }
        }
    }

    pub fn excess<'a>(&'a self, need: &'a Need) -> Option<Excess<'a>> {
        let mut names = need.pieces.iter().flat_map(|piece| piece.pod.charges.keys());
        let counted = names.find_map(|name| self.excess_in(name, need));
        let refused = || need.pieces.iter().find_map(|piece| piece.pod.refusal.as_deref());
        counted.or_else(|| refused().map(Excess::Refused))
    }

    fn excess_in<'a>(&'a self, name: &'a str, need: &Need) -> Option<Excess<'a>> {
        let quota = self.all.get(name)?;
        quota.max.iter().find_map(|(resource, max)| {
            let wanted = need.pieces.iter().filter_map(|piece| {
                Some(i128::from(piece.pod.charges.get(name)?.get(resource)) * piece.count as i128)
            });
            let (need, max) = (wanted.sum::<i128>(), i128::from(max));
            let charged = self.charged.get(name).map_or(0, |charged| charged.get(resource));
            let used = charged + i128::from(quota.foreign.get(resource));
            (need > 0 && used + need > max).then_some(Excess::Amount {
                quota: name,
                resource,
                need,
                used,
                max,
            })
        })
    }
}

impl Scheduler {
    pub(super) fn on_quota(&mut self, name: String, quota: Option<Quota>) {
        if self.quotas.all.get(&name) != quota.as_ref() {
            match quota {
                Some(quota) => self.quotas.all.insert(name, quota),
                None => self.quotas.all.remove(&name),
            };
            self.freed = true;
        }
    }

    pub(super) fn on_namespace(&mut self, now: Time, name: String, namespace: Option<Namespace>) {
        let settings = namespace.clone().unwrap_or_default();
        match namespace {
            Some(namespace) => self.namespaces.insert(name.clone(), namespace),
            None => self.namespaces.remove(&name),
        };
        let members = self.apps.iter().filter(|(_, app)| app.namespace == name);
        for key in members.map(|(key, _)| key).collect::<Vec<AppKey>>() {
            self.close_accounts(key);
            self.apps[key].groups.clone_from(&settings.groups);
            self.tree.apply_namespace(self.apps[key].queue, &name, &settings);
            self.open_accounts(key);
            self.refresh(now, key);
            self.layout_changed();
        }
    }
}
