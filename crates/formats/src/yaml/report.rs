//! Collects the errors and warnings of one file, within bounds.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use super::tree::{self, Lines, Node};
use crate::wording::shown;
use crate::{FILE_BYTES_MAX, Problem, input};

/// The most errors, and the most warnings, that are kept. More would scroll the first ones away.
const PROBLEMS_MAX: usize = 30;
/// Hints take time to find, so a file that repeats an error endlessly is cut short too.
const REPEATS_MAX: usize = 10 * PROBLEMS_MAX;

/// A field's position in [`Report::steps`]. A document has none.
pub type Place = Option<usize>;

pub enum Step {
    Key(Rc<str>),
    Index(usize),
}

#[derive(Default)]
struct Problems {
    kept: Vec<Problem>,
    seen: usize,
    dropped: bool,
}

#[derive(Default)]
pub struct Report {
    file: String,
    errors: RefCell<Problems>,
    warnings: RefCell<Problems>,
    /// Each visited field and its parent, so that a path is only spelt out for a problem.
    steps: RefCell<Vec<(Place, Step)>>,
    alias_bytes: Cell<usize>,
}

impl Report {
    pub fn new(file: &str) -> Report {
        Report { file: file.to_owned(), ..Report::default() }
    }

    /// The documents that are not empty. If there is an error, there may be none.
    pub fn documents(&self, bytes: &[u8]) -> Vec<Node> {
        let text = input::decode(&self.file, bytes).map_err(|problem| self.error(problem));
        text.ok().and_then(|text| tree::parse(&text, Lines::After(0), self)).unwrap_or_default()
    }

    /// The value and the warnings, unless there are errors.
    pub fn finish<T>(self, value: T) -> Result<(T, Vec<Problem>), Vec<Problem>> {
        match self.errors.into_inner().sorted(&self.file, "errors") {
            errors if errors.is_empty() => {
                Ok((value, self.warnings.into_inner().sorted(&self.file, "warnings")))
            }
            errors => Err(errors),
        }
    }

    pub fn error(&self, problem: Problem) {
        self.errors.borrow_mut().add(problem);
    }

    pub fn warn(&self, problem: Problem) {
        self.warnings.borrow_mut().add(problem);
    }

    pub fn file_error(&self, cause: &str, hint: &str) {
        self.error(Problem::of_file(&self.file, cause, hint));
    }

    /// The number of errors so far. Comparing it lets a check be skipped if what it relies on was bad.
    pub fn errors_seen(&self) -> usize {
        self.errors.borrow().seen
    }

    pub fn is_full(&self) -> bool {
        self.errors.borrow().dropped
    }

    pub(super) fn problem(&self, line: u32, field: String, cause: String, hint: &str) -> Problem {
        Problem { line: Some(line.into()), field, ..Problem::of_file(&self.file, cause, hint) }
    }

    /// Whether the file may expand by this much more.
    pub(super) fn spend_on_alias(&self, bytes: usize) -> bool {
        self.alias_bytes.update(|spent| spent + bytes);
        self.alias_bytes.get() <= FILE_BYTES_MAX
    }

    pub(super) fn step(&self, parent: Place, step: Step) -> Place {
        let mut steps = self.steps.borrow_mut();
        steps.push((parent, step));
        Some(steps.len() - 1)
    }

    pub(super) fn path(&self, place: Place) -> String {
        let Some(place) = place else { return String::new() };
        let (parent, step) = &self.steps.borrow()[place];
        let above = self.path(*parent);
        match step {
            Step::Index(index) => format!("{above}[{index}]"),
            Step::Key(key) if above.is_empty() => shown(key),
            Step::Key(key) => format!("{above}.{}", shown(key)),
        }
    }
}

impl Problems {
    fn add(&mut self, problem: Problem) {
        self.seen += 1;
        self.dropped |= self.seen > REPEATS_MAX;
        // A mistake within an anchor is met again at each alias.
        let key = |problem: &Problem| problem.field.rsplit('.').next().map(str::to_owned);
        let same = |kept: &Problem| {
            (kept.line, &kept.cause) == (problem.line, &problem.cause) && key(kept) == key(&problem)
        };
        if self.kept.iter().any(same) {
            return;
        }
        if self.kept.len() < PROBLEMS_MAX {
            self.kept.push(problem);
        } else {
            self.dropped = true;
        }
    }

    fn sorted(mut self, file: &str, noun: &str) -> Vec<Problem> {
        self.kept.sort_by_key(|problem| problem.line);
        if self.dropped {
            let cause = format!("further {noun} are not shown");
            self.kept.push(Problem::of_file(file, cause, "fix these, and check it again"));
        }
        self.kept
    }
}
