//! Why a request failed, and when to try it again.

use crate::{Error, Observer};
use std::time::Duration;

/// The pause after each failure in a row. They add up to as long as `huggingface_hub` waits.
const PAUSES_MS: [u64; 7] = [250, 500, 1000, 2000, 4000, 8000, 8000];
/// The hub's rate limits last five minutes.
const LONGEST_PAUSE: Duration = Duration::from_secs(900);
/// A pause of this length that the hub asked for is explained.
const NOTICEABLE: Duration = Duration::from_secs(2);

pub(super) type Attempt<T> = Result<T, Failure>;

pub(super) enum Failure {
    /// No connection could be made.
    Unreachable(String),
    /// Trying again may help, after any `pause` that the hub asked for.
    Transient {
        why: String,
        pause: Option<Duration>,
    },
    Refused(String),
    /// The hub knows the model, and says that it lacks the revision or the file.
    Absent(String),
    Local(Error),
}

impl Failure {
    pub(super) fn transient(why: String) -> Self {
        Self::Transient { why, pause: None }
    }

    pub(super) fn reason(&self) -> String {
        match self {
            Self::Unreachable(why)
            | Self::Transient { why, .. }
            | Self::Refused(why)
            | Self::Absent(why) => why.clone(),
            Self::Local(error) => error.to_string(),
        }
    }

    pub(super) fn into_error(self, what: &str) -> Error {
        match self {
            Self::Local(error) => error,
            remote => Error::Unavailable(format!("cannot get {what}: {}", remote.reason())),
        }
    }
}

/// Counts failures in a row.
pub(super) struct Backoff<'a> {
    observer: &'a dyn Observer,
    failures: usize,
    /// The pauses that a host gets if it cannot be reached at all.
    reconnections: usize,
}

impl<'a> Backoff<'a> {
    pub(super) fn new(observer: &'a dyn Observer) -> Self {
        Self { observer, failures: 0, reconnections: PAUSES_MS.len() }
    }

    /// For the first request. Without a network, a mistyped folder is then reported in a second.
    pub(super) fn first_contact(observer: &'a dyn Observer) -> Self {
        Self { reconnections: 2, ..Self::new(observer) }
    }

    /// Starts counting again, after progress.
    pub(super) fn reset(&mut self) {
        self.failures = 0;
    }

    /// Waits until it is time for another try, or returns the failure if there will be none.
    pub(super) fn pause(&mut self, failure: Failure) -> Attempt<()> {
        let Some(&usual) = PAUSES_MS.get(self.failures) else { return Err(failure) };
        let pause = match &failure {
            Failure::Transient { pause: Some(asked), why } if *asked > LONGEST_PAUSE => {
                let minutes = asked.as_secs().div_ceil(60);
                return Err(Failure::Refused(format!("{why}, in {minutes} minutes")));
            }
            Failure::Transient { pause: Some(asked), .. } => *asked,
            Failure::Transient { .. } => Duration::from_millis(usual),
            Failure::Unreachable(_) if self.failures < self.reconnections => {
                Duration::from_millis(usual)
            }
            _ => return Err(failure),
        };
        if matches!(failure, Failure::Transient { pause: Some(_), .. }) && pause >= NOTICEABLE {
            self.observer.notice(&format!("waiting {} s, as the hub asks", pause.as_secs()));
        }
        self.failures += 1;
        std::thread::sleep(pause);
        Ok(())
    }

    pub(super) fn retry<T>(mut self, mut attempt: impl FnMut() -> Attempt<T>) -> Attempt<T> {
        loop {
            match attempt() {
                Err(failure) => self.pause(failure)?,
                success => return success,
            }
        }
    }
}
