//! Lists of users and groups: ACLs, and the filters of placement rules.

use std::str::FromStr;

use regex_lite::Regex;

use super::{Problem, WILDCARD};

/// An access control list. The default admits nobody.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Acl {
    pub everyone: bool,
    pub users: Vec<String>,
    pub groups: Vec<String>,
}

impl Acl {
    pub fn everyone() -> Acl {
        Acl { everyone: true, ..Acl::default() }
    }

    pub fn admits(&self, user: &str, groups: &[String]) -> bool {
        self.everyone
            || self.users.iter().any(|listed| listed == user)
            || self.groups.iter().any(|listed| groups.contains(listed))
    }
}

/// Reads `*` or `user,user group,group`. The path of a problem is empty.
impl FromStr for Acl {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Acl, Problem> {
        let (users, groups) = text.split_once(' ').unwrap_or((text, ""));
        let groups = groups.trim();
        if groups.contains(char::is_whitespace) {
            return Err(Problem {
                path: Vec::new(),
                cause: format!("the ACL `{text}` has more than two parts"),
                remedy: "write `user,user group,group`, with one space and none after commas"
                    .into(),
            });
        }
        let names = |list: &str| -> Vec<String> {
            list.split(',').filter(|name| !name.is_empty()).map(str::to_owned).collect()
        };
        let (users, groups) = (names(users), names(groups));
        if users.iter().chain(&groups).any(|name| name == WILDCARD) {
            return Ok(Acl::everyone());
        }
        Ok(Acl { everyone: false, users, groups })
    }
}

/// Whom a placement rule is for. With both lists empty it covers everyone.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Filter {
    /// Whether the rule applies to everyone except those listed.
    pub deny: bool,
    /// The users. A list with one entry may be a regular expression.
    pub users: Vec<String>,
    pub groups: Vec<String>,
}

/// Compiles a list that consists of one regular expression. A dot alone does not make a name one.
pub(super) fn pattern(list: &[String]) -> Option<Result<Regex, regex_lite::Error>> {
    match list {
        [only] if only == WILDCARD => Some(Regex::new("")),
        [only] if only.contains(|c| r"^$*+?()[]{}|\".contains(c)) => Some(Regex::new(only)),
        _ => None,
    }
}

/// A [`Filter`] with its expressions compiled.
#[derive(Debug)]
pub(crate) struct CompiledFilter {
    filter: Filter,
    users: Option<Regex>,
    groups: Option<Regex>,
}

impl CompiledFilter {
    pub(crate) fn new(filter: &Filter) -> CompiledFilter {
        let compiled = |list| pattern(list).and_then(Result::ok);
        let (users, groups) = (compiled(&filter.users), compiled(&filter.groups));
        CompiledFilter { filter: filter.clone(), users, groups }
    }

    pub(crate) fn passes(&self, user: &str, groups: &[String]) -> bool {
        let listed = |list: &[String], pattern: &Option<Regex>, name: &str| match pattern {
            Some(pattern) => pattern.is_match(name),
            None => list.iter().any(|listed| listed == name),
        };
        let filter = &self.filter;
        let covered = (filter.users.is_empty() && filter.groups.is_empty())
            || listed(&filter.users, &self.users, user)
            || groups.iter().any(|group| listed(&filter.groups, &self.groups, group));
        covered != filter.deny
    }
}
