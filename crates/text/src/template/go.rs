//! Go templates, run as Ollama runs them.

use gotmpl::parse::{CommandNode, Expr, ListNode, Node, Parser, PipeNode};
use gotmpl::{TemplateError, Value};
use serde_json::{Value as Json, json};

use super::go_values::{self, record};
use super::{Conversation, Output};
use crate::error::{Error, Result};

/// Rounds of all loops together. Published templates take a few for each message or tool.
const MAX_LOOP_ROUNDS: u64 = 2_000_000;
/// A loop could otherwise double a variable until memory runs out.
const MAX_VARIABLE_BYTES: usize = 32 << 20;
/// Stands for the answer that is still to come, in a template that has a place for one.
const RESPONSE_MARK: &str = "ZqResponseqZ";

const TREE_NAME: &str = "template";

pub struct Go {
    template: gotmpl::Template,
    /// Without `.Messages`, it is run once for each exchange.
    has_messages: bool,
    has_suffix: bool,
    thinks: bool,
}

fn failed(error: TemplateError) -> Error {
    Error::Template(error.to_string())
}

fn pipe_through(pipe: &mut PipeNode, function: &str) {
    fuse_slice_lengths(pipe);
    pipe.commands.push(CommandNode { pos: pipe.pos, args: vec![Expr::Identifier(pipe.pos, function.into())] });
}

/// Most templates ask `len (slice $.Messages $i)` of each message. The crate's `slice` copies, which would make that
/// quadratic, so it becomes one call of [`length_from`].
fn fuse_slice_lengths(pipe: &mut PipeNode) {
    for command in &mut pipe.commands {
        if let [Expr::Identifier(at, len), Expr::Pipe(_, inner)] = &command.args[..]
            && let [CommandNode { args, .. }] = &inner.commands[..]
            && let [Expr::Identifier(_, slice), list, from] = &args[..]
            && (len.as_str(), slice.as_str()) == ("len", "slice")
        {
            command.args = vec![Expr::Identifier(*at, "lengthFrom".into()), list.clone(), from.clone()];
        }
        for argument in &mut command.args {
            if let Expr::Pipe(_, inner) = argument {
                fuse_slice_lengths(inner);
            }
        }
    }
}

fn length_from(arguments: &[Value]) -> gotmpl::Result<Value> {
    let (length, from) = match arguments {
        [Value::List(items), from] => (items.len(), from.as_int()),
        [Value::String(text), from] => (text.len(), from.as_int()),
        _ => (0, None),
    };
    let rest = from.and_then(|from| length.checked_sub(from.try_into().ok()?));
    rest.map(|rest| Value::Int(rest as i64)).ok_or_else(|| TemplateError::Exec("a slice is out of range".into()))
}

/// Ollama's tools and arguments print as JSON, which takes a function here. Values that are kept get a size check.
fn instrument(list: &mut ListNode) -> Result<()> {
    for node in &mut list.nodes {
        match node {
            Node::Action(action) if action.pipe.decl.is_empty() => pipe_through(&mut action.pipe, "printed"),
            Node::Action(action) => pipe_through(&mut action.pipe, "bounded"),
            Node::If(branch) | Node::Range(branch) | Node::With(branch) => {
                pipe_through(&mut branch.pipe, "bounded");
                [&mut branch.body].into_iter().chain(&mut branch.else_body).try_for_each(instrument)?;
            }
            Node::List(inner) => instrument(inner)?,
            // Templates could call each other without end, and the crate counts only loops.
            Node::Template(_) => return Err(Error::Template("`template` and `block` are not supported".into())),
            _ => {}
        }
    }
    Ok(())
}

fn bounded(value: &Value) -> gotmpl::Result<Value> {
    match value.as_str() {
        Some(text) if text.len() > MAX_VARIABLE_BYTES => {
            Err(TemplateError::Exec(format!("a variable is over the limit of {} MiB", MAX_VARIABLE_BYTES >> 20)))
        }
        _ => Ok(value.clone()),
    }
}

fn date(days_ago: u64) -> gotmpl::Result<Value> {
    Ok(go_values::text(&(chrono::Local::now().date_naive() - chrono::Days::new(days_ago)).to_string()))
}

/// Neighbours with the same role become one message, unless they are results or would lose calls.
fn collated(messages: &[Json]) -> Vec<Json> {
    let mut collated = Vec::<Json>::new();
    for message in messages {
        let is_text = |message: &Json| message["role"] != "tool" && message["tool_calls"].is_null();
        match collated.last_mut().filter(|last| last["role"] == message["role"] && is_text(last) && is_text(message)) {
            Some(Json::Object(last)) => {
                if let Some(Json::String(text)) = last.get_mut("content") {
                    text.extend(["\n\n", content(message)]);
                }
            }
            _ => collated.push(message.clone()),
        }
    }
    collated
}

fn content(message: &Json) -> &str {
    message["content"].as_str().unwrap_or_default()
}

impl Go {
    pub fn new(source: &str) -> Result<Go> {
        let [has_messages, has_response, has_suffix, thinks] =
            [".Messages", ".Response", ".Suffix", ".Thinking"].map(|field| source.contains(field));
        let source = if has_messages || has_response { source.into() } else { format!("{source}{{{{ .Response }}}}") };
        let (mut tree, _) = Parser::new(&source, "{{", "}}").and_then(Parser::parse).map_err(failed)?;
        instrument(&mut tree)?;
        let unary = |function: fn(&Value) -> gotmpl::Result<Value>| {
            move |arguments: &[Value]| function(arguments.first().unwrap_or(&Value::Nil))
        };
        let template = gotmpl::Template::new("")
            .max_range_iters(MAX_LOOP_ROUNDS)
            .func("printed", unary(|value| Ok(go_values::printed(value))))
            .func("lengthFrom", length_from)
            .func("bounded", unary(bounded))
            .func("json", unary(|value| Ok(go_values::text(&go_values::marshal(value)))))
            .func("toTypeScriptType", unary(|value| Ok(go_values::text(&go_values::typescript_type(value)))))
            .func("currentDate", |_| date(0))
            .func("yesterdayDate", |_| date(1))
            .add_parse_tree(TREE_NAME, tree);
        Ok(Go { template, has_messages, has_suffix, thinks })
    }

    pub fn render(&self, conversation: &Conversation, asking: bool) -> Result<String> {
        let mut messages = collated(&conversation.messages);
        // These templates always ask for an answer. What a later turn shares is what precedes that answer's text.
        if !asking && messages.last().is_some_and(|last| last["role"] != "assistant") {
            messages.extend(["assistant", "user"].map(|role| json!({"role": role, "content": RESPONSE_MARK})));
        }
        let mut prompt = if self.has_messages {
            self.whole(conversation, &messages)?
        } else {
            self.by_exchanges(conversation, &messages)?
        };
        prompt.truncate(prompt.rfind(RESPONSE_MARK).filter(|_| !self.has_messages).unwrap_or(prompt.len()));
        Ok(prompt)
    }

    pub fn render_infill(&self, prefix: &str, suffix: &str) -> Option<Result<String>> {
        let fields = [("Prompt", go_values::text(prefix)), ("Suffix", go_values::text(suffix))];
        self.has_suffix.then(|| self.run(&Conversation::default(), [fields.into()]))
    }

    fn whole(&self, conversation: &Conversation, messages: &[Json]) -> Result<String> {
        let system = Vec::from_iter(messages.iter().filter(|message| message["role"] == "system").map(content));
        let fields = [
            ("System", go_values::text(&system.join("\n\n"))),
            ("Messages", Value::List(messages.iter().map(go_values::message).collect())),
            ("Tools", Value::List(conversation.tools.iter().map(go_values::tool).collect())),
        ];
        self.run(conversation, [fields.into()])
    }

    fn by_exchanges(&self, conversation: &Conversation, messages: &[Json]) -> Result<String> {
        let mut exchanges = vec![[""; 3]];
        for message in messages {
            let Some(place) = ["system", "user", "assistant"].iter().position(|role| message["role"] == *role) else {
                continue;
            };
            if exchanges.last().is_some_and(|last| last[place..].iter().any(|text| !text.is_empty())) {
                exchanges.push([""; 3]);
            }
            exchanges.last_mut().into_iter().for_each(|last| last[place] = content(message));
        }
        if exchanges.last().is_some_and(|[.., response]| !response.is_empty()) && !conversation.continues {
            exchanges.push([""; 3]);
        }
        if let Some([.., response @ ""]) = exchanges.last_mut() {
            *response = RESPONSE_MARK;
        }
        let fields =
            |texts: [&str; 3]| ["System", "Prompt", "Response"].into_iter().zip(texts.map(go_values::text)).collect();
        self.run(conversation, exchanges.into_iter().map(fields))
    }

    /// Runs once for each set of fields.
    fn run(
        &self,
        conversation: &Conversation,
        runs: impl IntoIterator<Item = Vec<(&'static str, Value)>>,
    ) -> Result<String> {
        // Ollama turns thinking on for a model that has it, unless the request says otherwise.
        let thinking = conversation.thinking.or(self.thinks.then_some(true));
        let defaults = ["System", "Prompt", "Response", "Suffix"].map(|name| (name, go_values::text("")));
        let switches = [
            ("Think", Value::Bool(thinking == Some(true))),
            ("IsThinkSet", Value::Bool(thinking.is_some())),
            ("ThinkLevel", go_values::text(conversation.reasoning_effort.as_deref().unwrap_or_default())),
        ];
        let mut output = Output::default();
        let outcome = runs.into_iter().try_for_each(|fields| {
            let data = record(defaults.iter().chain(&switches).cloned().chain(fields));
            self.template.execute_template(&mut output, TREE_NAME, &data).map_err(failed)
        });
        output.text(outcome)
    }
}
