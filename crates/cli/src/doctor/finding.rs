//! The result of one check.

use serde_json::{Value, json};

pub(super) struct Finding {
    pub(super) name: &'static str,
    pub(super) status: Status,
    pub(super) summary: String,
    pub(super) value: Value,
    pub(super) fix: Option<String>,
}

impl Finding {
    pub(super) fn ok(
        name: &'static str,
        value: impl Into<Value>,
        summary: impl Into<String>,
    ) -> Self {
        Self { name, status: Status::Ok, summary: summary.into(), value: value.into(), fix: None }
    }

    /// Marks the finding if `wrong` holds and nothing has marked it yet.
    pub(super) fn unless(
        mut self,
        wrong: bool,
        status: Status,
        why: &str,
        fix: impl Into<String>,
    ) -> Self {
        if wrong && self.status == Status::Ok {
            self.status = status;
            self.fix = Some(fix.into());
            self.summary = format!("{}: {why}", self.summary);
        }
        self
    }

    pub(super) fn to_json(&self) -> Value {
        json!({
            "name": self.name,
            "status": self.status.name(),
            "value": self.value,
            "summary": self.summary,
            "fix": self.fix,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Status {
    Ok,
    /// AF_XDP works, but not as well or not as one might expect.
    Warning,
    /// AF_XDP will not work.
    Problem,
}

impl Status {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Warning => "warning",
            Self::Problem => "problem",
        }
    }
}
