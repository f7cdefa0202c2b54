//! Placement rules: which queue takes an application, or why none does.

use std::collections::BTreeMap;
use std::fmt;

use crate::Application;
use crate::config::{self, CompiledFilter, PlacementRule, RuleKind, is_queue_name};
use crate::queues::{QueueId, RECOVERY, ROOT, Tree};

/// The most levels of a queue that a rule creates. A request chooses the path, and every placement walks it.
const CREATED_LEVELS_MAX: usize = 16;
pub(crate) const NAMESPACE: &str = "namespace";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub cause: String,
    pub hint: String,
    /// Whether an ACL is the reason for the refusal.
    pub forbidden: bool,
}

impl Refusal {
    pub(crate) fn new(cause: String, hint: &str) -> Refusal {
        Refusal { cause, hint: hint.into(), forbidden: false }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.cause)
    }
}

impl std::error::Error for Refusal {}

#[derive(Debug)]
pub(crate) struct Rule {
    kind: RuleKind,
    create: bool,
    value: String,
    parent: Option<Box<Rule>>,
    sieve: CompiledFilter,
}

/// Builds the tags that `tag` rules match. Tenants write the labels, so labels that could pass for facts
/// about the namespace are dropped: `namespace` in any letter case, and keys such as YuniKorn's
/// `namespace.parentqueue`.
pub fn tags(mut labels: BTreeMap<String, String>, namespace: &str) -> BTreeMap<String, String> {
    labels.retain(|key, _| {
        !key.split('.').next().is_some_and(|own| own.eq_ignore_ascii_case(NAMESPACE))
    });
    labels.insert(NAMESPACE.into(), namespace.into());
    labels
}

/// Splits a queue's path into the names below `root`, and says whether the path began with `root`.
fn split(path: &str) -> (Vec<String>, bool) {
    let mut names: Vec<String> = path.split('.').map(str::to_lowercase).collect();
    let rooted = names[0] == config::ROOT;
    names.drain(..usize::from(rooted));
    (names, rooted)
}

impl Rule {
    pub(crate) fn all(written: &[PlacementRule]) -> Vec<Rule> {
        let provided = [PlacementRule::default()];
        (if written.is_empty() { &provided } else { written }).iter().map(Rule::new).collect()
    }

    fn new(rule: &PlacementRule) -> Rule {
        let parent = rule.parent.as_deref().map(|parent| Box::new(Rule::new(parent)));
        let (value, sieve) = (rule.value.clone(), CompiledFilter::new(&rule.filter));
        Rule { kind: rule.kind, create: rule.create, value, parent, sieve }
    }

    /// The path below `root` that the rule gives, if it applies.
    fn path(&self, tree: &Tree, app: &Application) -> Option<Vec<String>> {
        self.admits(app).then(|| self.unfiltered_path(tree, app))?
    }

    fn admits(&self, app: &Application) -> bool {
        self.sieve.passes(&app.user, &app.groups)
    }

    fn goes_by_label(&self) -> bool {
        let is_own = self.kind == RuleKind::Tag && !self.value.eq_ignore_ascii_case(NAMESPACE);
        is_own || self.parent.as_ref().is_some_and(|parent| parent.goes_by_label())
    }

    fn unfiltered_path(&self, tree: &Tree, app: &Application) -> Option<Vec<String>> {
        let flat = |name: &str| (vec![name.to_lowercase().replace('.', "_dot_")], false);
        let (names, rooted) = match self.kind {
            RuleKind::Provided => {
                let name = app.scheduling.queue.as_ref().filter(|name| !name.is_empty())?;
                let above = self.parent.as_ref().and_then(|parent| parent.path(tree, app));
                let exists = |names: &[String]| {
                    tree.descend(&[above.as_deref().unwrap_or_default(), names].concat())
                        .1
                        .is_empty()
                };
                // To YuniKorn `a.b` is one name. It is a path only if there is a queue `a` and none of that name.
                let (path, rooted) = split(name);
                let is_path = rooted || (exists(&path[..1]) && !exists(&flat(name).0));
                if is_path { (path, rooted) } else { flat(name) }
            }
            RuleKind::Fixed => split(&self.value),
            RuleKind::User => flat(&app.user),
            RuleKind::Tag => {
                let mut tags = app.tags.iter().filter(|(_, value)| !value.is_empty());
                let (_, tag) = tags.find(|(key, _)| key.eq_ignore_ascii_case(&self.value))?;
                if tag.to_lowercase().starts_with("root.") { split(tag) } else { flat(tag) }
            }
        };
        let Some(parent) = &self.parent else { return Some(names) };
        if rooted && self.kind != RuleKind::Tag {
            return Some(names);
        }
        let prefix = parent.path(tree, app)?;
        // A label cannot name a queue outside the parent that the rule gives.
        let names = if rooted { names.strip_prefix(&prefix[..])?.to_vec() } else { names };
        (parent.create || tree.descend(&prefix).1.is_empty()).then(|| [prefix, names].concat())
    }
}

fn check(tree: &Tree, app: &Application, names: &[String], create: bool) -> Result<(), Refusal> {
    const OTHER: &str = "name a leaf queue that `remuster queues` lists";
    let (id, missing) = tree.descend(names);
    let (queue, path) = (&tree.queues[id], || [&[config::ROOT.into()], names].concat().join("."));
    let admitted = tree.lineage(id).any(|(_, queue)| {
        [&queue.submit_acl, &queue.admin_acl].iter().any(|acl| acl.admits(&app.user, &app.groups))
    });
    let cause = if names.iter().any(|name| name == RECOVERY) {
        format!("queue `{}` is only for work that was running before a restart", path())
    } else if !missing.is_empty() && !create {
        format!("there is no queue `{}`", path())
    } else if let Some(name) = missing.iter().find(|name| !is_queue_name(name)) {
        let hint = "use up to 64 letters, digits and `_:#/@-`";
        return Err(Refusal::new(format!("`{name}` cannot name a queue"), hint));
    } else if !missing.is_empty() && names.len() > CREATED_LEVELS_MAX {
        format!("the queue is {} levels deep, and the most is {CREATED_LEVELS_MAX}", names.len())
    } else if !missing.is_empty() && queue.leaf {
        format!("queue `{}` cannot be created, since `{}` is a leaf", path(), queue.path)
    } else if missing.is_empty() && !queue.leaf {
        format!("queue `{}` is a parent, and only leaves take jobs", queue.path)
    } else if queue.draining {
        format!("queue `{}` has been removed, and is draining", queue.path)
    } else if !admitted {
        let cause = format!("user `{}` may not submit to queue `{}`", app.user, path());
        let hint = "choose another queue, or have the user or a group added to its `submitacl`";
        return Err(Refusal { forbidden: true, ..Refusal::new(cause, hint) });
    } else {
        return Ok(());
    };
    Err(Refusal::new(cause, OTHER))
}

/// Whether `fixed` rules give this queue only to users other than the application's.
fn is_given_to_others(tree: &Tree, rules: &[Rule], app: &Application, path: &[String]) -> bool {
    let gives = |rule: &&Rule| {
        rule.kind == RuleKind::Fixed
            && rule.unfiltered_path(tree, app).is_some_and(|own| own == path)
    };
    let mut givers = rules.iter().filter(gives).peekable();
    givers.peek().is_some() && !givers.any(|rule| rule.admits(app))
}

/// Finds the application's queue, and creates it if need be.
pub(crate) fn place(
    tree: &mut Tree,
    rules: &[Rule],
    app: &Application,
) -> Result<QueueId, Refusal> {
    if let Some(path) = &app.accepted_into
        && let (id, []) = tree.descend(&split(path).0)
        && tree.queues[id].leaf
    {
        return Ok(id);
    }
    let mut refusal: Option<Refusal> = None;
    let ruled = rules.iter().filter_map(|rule| {
        let path = rule.path(tree, app)?;
        let is_taken = rule.goes_by_label() && is_given_to_others(tree, rules, app, &path);
        (!is_taken).then_some((path, rule.create))
    });
    let found = ruled.chain([(vec!["default".into()], false)]).find(|(names, create)| {
        // The refusal of the first rule that applied is kept, since it is closest to what the user intended.
        check(tree, app, names, *create).map_err(|why| refusal.get_or_insert(why)).is_ok()
    });
    let names = match (found, refusal) {
        (Some((names, _)), _) => names,
        (None, Some(why)) if app.accepted_into.is_none() && app.placed.is_empty() => {
            return Err(why);
        }
        (None, _) => return Ok(recovery(tree)),
    };
    let (id, missing) = tree.descend(&names);
    Ok(tree.create(id, missing))
}

fn recovery(tree: &mut Tree) -> QueueId {
    let known = tree.queues[ROOT].children.get(RECOVERY).copied();
    known.unwrap_or_else(|| tree.create(ROOT, &[RECOVERY.into()]))
}
