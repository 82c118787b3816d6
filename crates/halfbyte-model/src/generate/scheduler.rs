//! Continuous batching, after Orca (Yu et al., OSDI 2022): answers advance together, and one that
//! ends gives its place to the next.

use super::costs::Costs;
use super::reply::Reply;
use super::step::{self, Turn};
use super::{Answer, Engine, GenerationConfig, Prompt};
use crate::decoder::{Interrupt, Slot, Workspace};
use crate::{Error, Model, Result};
use halfbyte::kv;
use std::ops::ControlFlow;

/// Each answer has the tokens that it would have alone. It borrows nothing, so that Python can
/// hold it between steps; every call must get the same [`Engine`].
#[doc(hidden)]
pub struct Scheduler {
    capacity: usize,
    empty_slot: Slot,
    jobs: Vec<Job>,
    workspace: Workspace,
    costs: Costs,
    widened_layers: usize,
}

struct Job {
    id: usize,
    slot: Slot,
    reply: Reply,
}

/// What a step gave the prompt with some id.
#[doc(hidden)]
pub enum Event {
    Text(usize, String),
    Done(usize, Result<Answer>),
}

impl Scheduler {
    /// Enough for a step to be bound by arithmetic on most processors.
    pub const DEFAULT_CAPACITY: usize = 8;

    pub fn new(model: &Model, cache: &kv::Options, capacity: usize) -> Result<Self> {
        if capacity == 0 {
            return Err(Error::Input("--batch-size must be at least 1".into()));
        }
        Ok(Self {
            capacity,
            empty_slot: Slot::new(model, cache)?,
            jobs: vec![],
            workspace: Workspace::default(),
            costs: Costs::default(),
            widened_layers: 0,
        })
    }

    pub fn with_interrupt(mut self, interrupt: Interrupt) -> Self {
        self.workspace.interrupt = Some(interrupt);
        self
    }

    pub fn has_room(&self) -> bool {
        self.jobs.len() < self.capacity
    }

    pub fn is_idle(&self) -> bool {
        self.jobs.is_empty()
    }

    /// The most that any finished answer had.
    pub fn widened_layers(&self) -> usize {
        self.widened_layers
    }

    /// Checks a prompt, and gives it a place.
    pub fn add(
        &mut self,
        engine: Engine,
        id: usize,
        prompt: Prompt,
        config: &GenerationConfig,
    ) -> Result<()> {
        let reply = Reply::new(engine, prompt, config)?;
        self.jobs.push(Job { id, slot: self.empty_slot.clone(), reply });
        Ok(())
    }

    /// Reads one new prompt, or else advances every answer. It fails only if it is interrupted.
    pub fn step(&mut self, engine: Engine) -> Result<Vec<Event>> {
        let mut events = Vec::new();
        match self.jobs.iter_mut().find(|job| !job.reply.is_started()) {
            Some(Job { id, slot, reply }) => {
                let stream = &mut |piece: &str| push_text(&mut events, *id, piece);
                let result = step::start(engine, &mut self.workspace, Turn { slot, reply }, stream);
                step::blame(reply, result)?;
            }
            None => {
                advance(engine, &mut self.workspace, &mut self.costs, &mut self.jobs, &mut events)?
            }
        }
        for job in self.jobs.extract_if(.., |job| job.reply.outcome.is_some()) {
            self.widened_layers = self.widened_layers.max(job.slot.widened_layers());
            events.push(Event::Done(job.id, job.reply.into_answer()));
        }
        Ok(events)
    }
}

fn advance(
    engine: Engine,
    workspace: &mut Workspace,
    costs: &mut Costs,
    jobs: &mut [Job],
    events: &mut Vec<Event>,
) -> Result<()> {
    if jobs.is_empty() {
        return Ok(());
    }
    let ids = Vec::from_iter(jobs.iter().map(|job| job.id));
    let turns = jobs.iter_mut().map(|Job { slot, reply, .. }| Turn { slot, reply });
    let streams = &mut |index: usize, piece: &str| push_text(events, ids[index], piece);
    match (step::advance(engine, workspace, costs, &mut Vec::from_iter(turns), streams), jobs) {
        (result, [job]) => step::blame(&mut job.reply, result),
        (result @ (Ok(()) | Err(Error::Interrupted)), _) => result,
        // One at a time, to find whose error it is.
        (Err(_), jobs) => {
            jobs.chunks_mut(1).try_for_each(|job| advance(engine, workspace, costs, job, events))
        }
    }
}

fn push_text(events: &mut Vec<Event>, id: usize, piece: &str) -> ControlFlow<()> {
    events.push(Event::Text(id, piece.into()));
    ControlFlow::Continue(())
}
