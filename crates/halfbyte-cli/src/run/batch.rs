//! `halfbyte run --batch`

use super::answer_fields;
use super::history::History;
use crate::console::{Console, print_line};
use crate::options::report_widening;
use anyhow::bail;
use halfbyte_model::{
    Answer, Engine, Error, Event, Finish, GenerationConfig, GenerationOptions, Observer, Prompt,
    Request, Requests, Scheduler,
};
use serde_json::{Map, Value};
use std::collections::{BTreeMap, BTreeSet};

pub(super) struct BatchRun<'a> {
    pub(super) engine: Engine<'a>,
    pub(super) scheduler: Scheduler,
    pub(super) config: GenerationConfig,
    /// From `--temperature`, which a line's filter does not undo.
    pub(super) temperature: Option<f32>,
    /// What comes before each line.
    pub(super) history: History,
    pub(super) console: &'a Console,
}

/// Results by line, which are printed in order.
#[derive(Default)]
struct Results {
    waiting: BTreeMap<usize, Row>,
    lines: u64,
    failed: Vec<usize>,
    cut_off: usize,
    idle_filters: usize,
}

struct Row {
    fields: Map<String, Value>,
    is_done: bool,
}

impl BatchRun<'_> {
    pub(super) fn run(mut self, requests: Requests) -> anyhow::Result<()> {
        let mut results = Results::default();
        let mut unknown_keys = BTreeSet::new();
        let mut requests = requests.fuse();
        let mut read_error = None;
        loop {
            while self.scheduler.has_room() && read_error.is_none() {
                let request = match requests.next() {
                    None => break,
                    Some(Ok(request)) => request,
                    // The lines before it still get their answers.
                    Some(Err(error)) => {
                        read_error = Some(error);
                        break;
                    }
                };
                for key in
                    request.unknown_keys.iter().filter(|&key| unknown_keys.insert(key.clone()))
                {
                    self.console.notice(&format!(
                        "ignoring `{key:.40}`, first seen on line {}",
                        request.line
                    ));
                }
                let is_greedy = request.options.temperature.or(self.temperature) == Some(0.0);
                results.idle_filters += usize::from(is_greedy && request.options.has_filter());
                let added = self.add(&request, results.lines);
                results.open(&request);
                if let Err(error) = added {
                    results.close(request.line, Err(error))?;
                }
            }
            if self.scheduler.is_idle() {
                break;
            }
            for event in self.scheduler.step(self.engine)? {
                if let Event::Done(line, result) = event {
                    results.close(line, result)?;
                }
            }
        }
        report_widening(self.console, self.scheduler.widened_layers());
        read_error.map_or_else(|| results.summarize(self.console), |error| Err(error.into()))
    }

    fn add(&mut self, request: &Request, index: u64) -> Result<(), Error> {
        if let Some(fault) = &request.fault {
            return Err(Error::Input(fault.clone()));
        }
        // Copies of a prompt are meant to get different samples.
        let mut config = self.config.clone();
        config.sampling.seed = config.sampling.seed.wrapping_add(index);
        let temperature = request.options.temperature.or(self.temperature);
        let config = GenerationOptions { temperature, ..request.options.clone() }.apply(&config)?;

        let mut history = self.history.clone();
        if let Some(tools) = &request.tools {
            let is_templated = history.is_chat() || request.messages.is_some();
            if !is_templated || !self.engine.tokenizer.template_mentions("tools") {
                return Err(Error::Input("no chat template reads `tools` here; drop them".into()));
            }
            history.variables.insert("tools".into(), tools.clone().into());
        }
        let add = |prompt: Prompt| self.scheduler.add(self.engine, request.line, prompt, &config);
        match (&request.messages, request.prompt.as_deref().unwrap_or_default()) {
            (Some(turns), _) => history.continue_with(turns, add),
            (None, "") => Err(Error::Input("`prompt` is empty; give some text".into())),
            (None, text) => history.ask(text, add),
        }
    }
}

impl Results {
    fn open(&mut self, request: &Request) {
        let mut fields = Map::from_iter([("line".into(), request.line.into())]);
        fields.extend(request.id.clone().map(|id| ("id".into(), id)));
        self.waiting.insert(request.line, Row { fields, is_done: false });
        self.lines += 1;
    }

    fn close(&mut self, line: usize, result: Result<Answer, Error>) -> anyhow::Result<()> {
        let row = self.waiting.get_mut(&line).expect("the line is open");
        row.is_done = true;
        match result {
            Ok(answer) => {
                self.cut_off += usize::from(answer.finish != Finish::Stop);
                row.fields.extend(answer_fields(&answer));
            }
            Err(error) => {
                self.failed.push(line);
                row.fields.insert("error".into(), error.to_string().into());
            }
        }
        while let Some(first) = self.waiting.first_entry().filter(|first| first.get().is_done) {
            print_line(Value::Object(first.remove().fields))?;
        }
        Ok(())
    }

    fn summarize(&self, console: &Console) -> anyhow::Result<()> {
        let Self { lines, cut_off, idle_filters, .. } = self;
        if *lines == 0 {
            bail!("--batch has no lines; give a JSON object with `prompt` or `messages` on each");
        }
        if *idle_filters > 0 {
            console.notice(&format!(
                "{idle_filters} of {lines} lines set a filter, which has no effect at temperature 0"
            ));
        }
        if *cut_off > 0 {
            console
                .notice(&format!("{cut_off} of {lines} answers were cut off; see their `finish`"));
        }
        if let Some(first) = self.failed.iter().min() {
            let count = self.failed.len();
            bail!("{count} of {lines} lines have no answer, first line {first}; see their `error`");
        }
        Ok(())
    }
}
