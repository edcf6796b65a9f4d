"""Secrets are masked, and what only looks like one is kept. Every secret here is made up."""

import dataclasses
import json
import random
import string
import subprocess
import sys
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorvitals.core.secrets.redact import (
    redact_command,
    redact_config,
    redact_strings,
    redact_text,
)

SECRET = "Zq" + "81x"


def made_up(length, alphabet=string.ascii_letters + string.digits):
    return "".join(random.Random(length).choices(alphabet, k=length))


HEX = "0123456789abcdef"
# The first group is known to detect-secrets, which checks that these shapes are realistic.
SCANNED_TOKENS = [
    "AK" + "IA" + made_up(16, string.ascii_uppercase),
    "gh" + "p_" + made_up(36),
    "gl" + "pat-" + made_up(20),
    "sk" + "-" + made_up(20) + "T3Blb" + "kFJ" + made_up(20),
    "sk" + "_live_" + made_up(24),
    "xo" + "xb-123456-789012-" + made_up(24),
    "S" + "G." + made_up(22) + "." + made_up(43),
    "py" + "pi-AgEIcHlwaS5vcmc" + made_up(72),
    "123456789" + ":" + made_up(35),
    "M" + made_up(23) + "." + made_up(6) + "." + made_up(27),
    "sq0" + "csp-" + made_up(43),
    made_up(32, HEX) + "-us12",
    "AK" + "Cp" + made_up(69),
    "ey" + "JhbGciOiJIUzI1NiJ9.ey" + "JzdWIiOiIxMjMifQ." + made_up(43),
]
TOKENS = [
    *SCANNED_TOKENS,
    "hf" + "_" + made_up(34, string.ascii_letters),
    "sk" + "-ant-api03-" + made_up(90),
    "wandb" + "_v1_" + made_up(70),
    "AI" + "za" + made_up(35),
    "np" + "m_" + made_up(36),
    "da" + "pi" + made_up(32, HEX),
    made_up(76) + "+A" + "St" + made_up(5) + "A==",
]


@pytest.mark.parametrize("index", range(len(TOKENS)))
@pytest.mark.parametrize("frame", ["{}", "got ({}) back", "'{}'", "x={}\n"])
def test_token_of_a_known_shape_is_masked_without_a_name(index, frame):
    assert redact_text(frame.format(TOKENS[index])) == frame.format("***")


def test_detect_secrets_finds_every_token_before_masking_and_none_after(tmp_path):
    text = "\n".join(f"saw {token} here" for token in SCANNED_TOKENS)
    (tmp_path / "before.txt").write_text(text)
    (tmp_path / "after.txt").write_text(redact_text(text))
    # In a process of its own, since importing it redirects warnings to logging.
    command = [sys.executable, "-m", "detect_secrets", "-c1", "scan", "--no-verify", "--all-files"]
    found = json.loads(subprocess.check_output(command, cwd=tmp_path))["results"]
    assert list(found) == ["before.txt"]
    assert len({hit["line_number"] for hit in found["before.txt"]}) == len(SCANNED_TOKENS)


SECRET_NAMES = str.split(
    "password PASSWORD db_pass dbpass pwd passphrase credential credentials secrets client_secret "
    "api_key api_keys apiKey APIKEY x-api-key api_key_prod api_key_2 OPENAI_API_KEY azure_key "
    "hf_token hf_tokens hub_token token access_token refreshToken auth authorization wandb.key "
    "aws_secret_access_key private_key PGPASSWORD acme_key acme_token github_pat token_prod cookie"
    " token_hf key_wandb KEY_OPENAI_2"
)
FORMS = [
    "{0}={1}",
    "export {0}={1}",
    "{0} = '{1}'",
    '{0}: str = "{1}"',
    'cfg["{0}"] = "{1}"',
    'os.environ.setdefault("{0}", "{1}")',
    "Args(lr=0.1, {0}='{1}', n=2)",
    "a: 1\n{0}: {1}\nb: 2",
    '{{"{0}": "{1}"}}',
    '{{"{0}":["a", "{1}"]}}',
    '"{{\\"{0}\\": \\"{1}\\"}}"',
    "{{'{0}': b'{1}'}}",
    "https://host.invalid/x?a=1&{0}={1}&b=2",
    "next=x%3F{0}%3D{1}",
    "train.py --{0} {1} --lr 1",
    "Command '['t.py', '--{0}', '{1}']' returned 1",
    "<{0}>{1}</{0}>",
    "ValueError: failed: {0}={1}",
]


@pytest.mark.parametrize("name", SECRET_NAMES)
def test_value_of_a_secret_name_is_masked_in_every_form(name):
    for form in FORMS:
        masked = redact_text(form.format(name, SECRET))
        assert SECRET not in masked, form
        assert name in masked
        assert redact_text(masked) == masked
    for value in (SECRET, [SECRET], ("bob", SECRET), {"a": {"b": [SECRET]}}):
        assert SECRET not in str(redact_config({"outer": [{name: value}]}))
    for arguments in ([f"--{name}", SECRET], [f"--{name}={SECRET}"], [f"+{name}={SECRET} x"]):
        assert SECRET not in str(redact_command(arguments))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("postgres://me:{}@db/x", "postgres://me:***@db/x"),
        ("redis://:{}@db:6379/0", "redis://:***@db:6379/0"),
        ("mongodb://u:pa/{}@h/db", "mongodb://u:***@h/db"),
        ("mysql://u:p@s/s#{}@h/db", "mysql://u:***@h/db"),
        ("https://u:{}@a.invalid/m@main", "https://u:***@a.invalid/m@main"),
        ("git+https://{}@git.invalid/a.git", "git+https://***@git.invalid/a.git"),
        ("https://{}:x-oauth-basic@git.invalid", "https://***:***@git.invalid"),
        ("http://a.invalid/x,ftp://u:{}@b", "http://a.invalid/x,ftp://u:***@b"),
        ("root:{}@tcp(db:3306)/x", "root:***@tcp(db:3306)/x"),
        ("https://a.invalid/c?sv=2022&sig={}&sp=r", "https://a.invalid/c?sv=2022&sig=***&sp=r"),
        ("url: /k?X-Amz-Signature={}", "url: /k?X-Amz-Signature=***"),
        ("https://hooks.slack.com/services/T0/B0/{}", "https://hooks.slack.com/services/***"),
        ("with url: /services/T01/B01/{} (Caused", "with url: /services/*** (Caused"),
        ("https://discord.com/api/webhooks/1/{}", "https://discord.com/api/webhooks/***"),
        ("https://chat.invalid/hooks/{}", "https://chat.invalid/hooks/***"),
        ("Authorization: Basic {}\nHost: a", "Authorization: Basic ***\nHost: a"),
        ("sent Bearer {} to it", "sent Bearer *** to it"),
        ("Cookie: a=1; b={}\nHost: a", "Cookie: ***\nHost: a"),
        ("curl -u bob:{} host", "curl -u bob:*** host"),
        ("wandb login {}", "wandb login ***"),
        ("sshpass -p{} ssh", "sshpass -p*** ssh"),
        ("ngrok config add-authtoken {}", "ngrok config add-authtoken ***"),
        ('password = f"{{prefix}}{}"', "password = ***"),
        ('password=", {}"', "password=***"),
        ("add_argument('--api-key', default='{}')", "add_argument('--api-key', default=***)"),
        ("f('--token', type=str, default='{}')", "f('--token', type=str, default=***)"),
        ("api_key = args.key or '{}'", "api_key = args.key or ***"),
        ("token = args.t if args.t else '{}'", "token = args.t if args.t else ***"),
        ("os.getenv('API_KEY') or '{}'", "os.getenv('API_KEY') or ***"),
        ("postgres://bob:123/{}@host", "postgres://bob:***@host"),
        ("postgresql+psycopg://bob:1/word@host/x", "postgresql+psycopg://bob:***@host/x"),
        ("https:/u:{}@h/x", "https:/u:***@h/x"),
        ("ftp://bob:123#{}@host/x", "ftp://bob:***@host/x"),
        ("password: two words {}\nlr: 1", "password: ***\nlr: 1"),
        ("DB_PASSWORD=a&b;{} python", "DB_PASSWORD=*** python"),
        ("secrets:\n  a: {}\n  b: c\nlr: 1", "secrets:\n  ***\nlr: 1"),
        ("Server=a;Pwd={};Db=b", "Server=a;Pwd=***;Db=b"),
        ("get(url, auth=('bob', '{}'))", "get(url, auth=(***, ***))"),
        ("auth=HTTPBasicAuth('bob', '{}')", "auth=HTTPBasicAuth(***, ***)"),
        ("password = os.getenv('DB_PW', 'plain')", "password = os.getenv('DB_PW', ***)"),
        ("[('password', 'plain')]", "[('password', ***)]"),
        ("401 for token=abcdef, retrying", "401 for token=***, retrying"),
        ("the password is hunter2", "the password is ***"),
        ("https://u:a'{}@h.invalid", "https://u:***@h.invalid"),
        ("Incorrect API key provided: {}abc1.", "Incorrect API key provided: ***."),
        ("Invalid API key: {}", "Invalid API key: ***"),
        ("the token '{}abc1' expired", "the token '***' expired"),
        ("password=123456", "password=***"),
        ("a -----BEGIN RSA PRIV" + "ATE KEY-----\n{}\n-----END RSA PRIVATE KEY----- b", "a *** b"),
        ("cut: -----BEGIN PRIV" + "ATE KEY-----\\n{}", "cut: ***"),
    ],
)
def test_only_the_secret_part_is_masked(text, expected):
    assert redact_text(text.format(SECRET)) == expected
    assert redact_text(expected) == expected


@pytest.mark.parametrize(
    "config",
    [
        {"wandb": {"key": "plain"}},
        {"tokens": {"github": "plain"}},
        {"env": [{"name": "HF_TOKEN", "value": "plain"}]},
        {"headers": [("X-Api-Key", "plain!")]},
        {"webhook_url": "https://a.invalid/plain"},
        {"https://bob:plain@a.invalid": 1},
        {"command": ["t.py", "--api-keys", "first", "plain"]},
    ],
)
def test_secret_is_found_from_what_surrounds_it(config):
    assert "plain" not in str(redact_config(config))


def test_secret_in_the_environment_is_masked_wherever_it_appears(monkeypatch):
    key = made_up(40, HEX)
    assert redact_text(f"refused {key}") == f"refused {key}"
    monkeypatch.setenv("WANDB_API_KEY", key)
    monkeypatch.setenv("DB_PASSWORD", "postgres")
    assert redact_text(f"postgres refused {key}") == "postgres refused ***"


@pytest.mark.parametrize(
    "command",
    [
        "wandb login {}",
        "wandb login --relogin --host https://a.invalid {}",
        "curl -u bob:{} host",
        "docker login -u bob -p {} host",
        "sshpass -p {} ssh",
        "/usr/bin/mysql -h db -u root -p{} runs",
        "mysqldump -p{}",
        "7z x -p{} data.7z",
        "unzip -q -P {} data.zip",
        "redis-cli -h cache -a {} ping",
        "mongosh -u bob -p {}",
        "az login --service-principal -u app --tenant t -p {}",
        "curl -sSLu bob:{} host",
        "curl -ubob:{} host",
        "curl --proxy-user bob:{} host",
        "wget --user bob:{} host",
        "http -a bob:{} host",
        "openssl rsa -passin pass:{}",
        "lftp -u bob,{} host",
        "smbclient //host/data -U bob%{}",
        "htpasswd -b users bob {}",
        "mc alias set s3 host bob {}",
        "vault login {}",
    ],
)
def test_login_command_is_masked_as_text_and_as_a_list(command):
    given = command.format(SECRET).split()
    expected = command.format("***").split()
    assert redact_command(given) == expected
    assert redact_config({"setup": given}) == {"setup": expected}
    for show in (" ".join, json.dumps, lambda words: str(subprocess.CalledProcessError(1, words))):
        assert redact_text(show(given)) == show(expected)


@pytest.mark.parametrize("secret", [SECRET, "sunshine", "two words"])
@pytest.mark.parametrize(
    "line",
    [
        "sshpass -p '{}' ssh host",
        'mysql -u root -p"{}" runs',
        "os.system(\"mysql -p'{}' runs\")",
        "echo '{}' | docker login -u bob --password-stdin",
        'echo "{}" | sudo -S mount data',
    ],
)
def test_quoted_secret_of_a_command_is_masked_whole(line, secret):
    assert redact_text(line.format(secret)) == line.format("***")
    assert redact_command(["sshpass", "-p", secret, "ssh"]) == ["sshpass", "-p", "***", "ssh"]


@pytest.mark.parametrize("literal", ["'X'", f'"{SECRET}"', "'a, b) c'", 'b"sunshine"'])
@pytest.mark.parametrize(
    "line",
    [
        "login({})",
        "wandb.login({}, relogin=True)",
        "huggingface_hub.login(\n    {},\n)",
        "hf_login({}.strip())",
        "login_to_hub({})",
        'smtp.login("bob@example.org", {})',
        "ftp.login(users[0], {})",
        'HTTPBasicAuth("bob", {})',
        'aiohttp.BasicAuth("bob", {})',
        'pika.PlainCredentials("bob", {})',
        'keyring.set_password("db", "bob", {})',
        "client.set_api_key({})",
        "SecretStr({})",
        'pymysql.connect(host, "bob", {}, "runs")',
        'client.connect("10.0.0.7", 22, "bob", {})',
        'FTP("files", "bob", {})',
    ],
)
def test_credential_passed_by_position_is_masked(line, literal):
    assert redact_text(line.format(literal)) == line.format("***")


@pytest.mark.parametrize("name", ["cohere.Client", "Github", "HfFolder.save_token", "Auth.Token"])
def test_client_hides_a_random_argument_and_shows_a_readable_one(name):
    assert redact_text(f"{name}('{made_up(40, HEX)}')") == f"{name}(***)"
    assert redact_text(f"{name}('my-team-project-name')") == f"{name}('my-team-project-name')"


HARMLESS = {
    "instance_token": "sks",
    "initializer_token": "sculpture",
    "pool_token": "cls",
    "rare_token": "ohwx",
    "warmup_tokens": "375M",
    "pad_token_hf": "<pad>",
    "best_key": "mAP@0.5",
    "save_key": "val/mIoU",
    "obs_key": "RGBD",
    "storage_key": "next_obs",
    "image": "docker://registry:5000/train@latest",
    "database": "postgres://db:5432/x?user=ada@lab",
    "drop_token": 0.1,
    "max_tokens": 1_000_000,
    "tokens": 300_000_000_000,
    "max_api_tokens": 4096,
    "pad_token": "<pad>",
    "eos_token": "</s>",
    "route_token": "[ROUTE]",
    "use_cls_token": True,
    "use_auth_token": True,
    "hub_token": None,
    "token_pooling": "mean",
    "num_key_value_heads": 8,
    "key_dim": 64,
    "tokenizer": "meta-llama/Llama-3.1-8B",
    "monitor_key": "val/top1_acc",
    "key": "input_ids",
    "reward_key": "score",
    "keys": ["image", "label"],
    "commit": made_up(40, HEX),
    "author": "Ada",
    "bypass": "none",
    "forward_pass": "fused",
    "pass_at_k": 10,
    "secret_dim": 64,
    "api_key_env": "OPENAI_API_KEY",
    "password_file": "/run/db",
    "columns": ["password", "label"],
    "PWD": "/home/ada",
    "baseline": "sk-learn-logistic-regression",
    "remote": "ssh://git@git.invalid/a.git",
    "data": "hf://datasets/org/name@main/train",
    "server": "https://host.invalid:80/a@b?page=2",
}


@pytest.mark.parametrize("name", HARMLESS)
def test_harmless_setting_is_kept_in_every_form(name):
    value = HARMLESS[name]
    assert redact_config({name: value}) == {name: value}
    for text in (f"{name}={value!r}", f"{name}: {value}", json.dumps({name: value})):
        assert redact_text(text) == text
    command = [f"--{name}", str(value), f"{name}={value}"]
    assert redact_command(command) == command


@pytest.mark.parametrize(
    "line",
    [
        "token = tokens[i]",
        "token = next_token",
        "key = kT / d",
        "key = args.key or 'input_ids'",
        "f(api_key=args.key, mode=args.mode or 'train')",
        "add_argument('--api-key'); add_argument('--mode', default='train')",
        "['docker', 'run', '-u', '1000:1000', '-p', '80:80']",
        "out = self.attn(query=query, key=key, value=value, key_padding_mask=mask)",
        "out = attend(q, key=k2)",
        "key = self.k_proj(x).view(b, t, -1)",
        "key = key / key.norm(dim=-1, keepdim=True)",
        "def forward(self, query: Tensor, key: Tensor, token: Tensor | None = None):",
        "for key in keys: total += key",
        "best = max(scores, key=lambda s: s[1])",
        "y = x[a:b] @ w",
        "key = l2norm(key, dim=-1)",
        "secret_head: output has NaN",
        "Cannot log 'api_key': it is a set",
        "model = load(name, token=hf_token)",
        "client = Client(api_key=os.environ['API_KEY'], password=password)",
        "secret = self.encoder(image)",
        "KeyError: 'input_ids'",
        'Missing key(s) in state_dict: "layer.0.key.weight"',
        "encoder.layer.0.attention.self.key: output has NaN",
        "Expected key.dtype: c10::Half and key: torch.float32",
        "the backward pass took 12ms",
        "first pass: 0.3s",
        "mysql -u root -p runs",
        "mysql -P3306 --port 3306 -p$MYSQL_PWD",
        "['mysql', '-p', 'runs']",
        "mysql runs && mkdir -pv out",
        "mkdir -p out; ssh -p 2222 host",
        "docker run -p 8080:80 -u app:staff image",
        "python -u pkg.train:main",
        "rsync -u host:data .",
        'os.system(f"sshpass -p {password} ssh")',
        "zip -r out.zip runs -p",
        "login(token)",
        'login(os.environ["HF_TOKEN"])',
        'login(f"{token}")',
        'ftp.login("anonymous")',
        'smtp.login("bob", password)',
        'login("bob", password=password)',
        'render_login_page("Welcome")',
        'get_secret("prod/db")',
        'getpass("Password: ")',
        'load_credentials("service.json")',
        'tokenizer.add_token("hello")',
        'graph.connect("a", "b", "relu")',
        'Client("tcp://10.0.0.7:8786")',
        'author("Bob")',
        'print("token: ", token, "of", count)',
        'g_key = f"{prefix}{name}_g"',
        'scores[i, banned_tokens] = -float("inf")',
        "self.hub_token = token",
        "tensorvitals replay /data/runs/1231-0356-train/rank-0/attempt-0-from-0/incidents/5",
    ],
)
def test_ordinary_code_and_messages_stay_readable(line):
    assert redact_text(line) == line


def test_configs_of_transformers_are_kept(tmp_path):
    transformers = pytest.importorskip("transformers")
    names = ["llama", "bert", "t5", "whisper", "clip", "llava", "mixtral", "gpt2", "wav2vec2"]
    configs = [transformers.AutoConfig.for_model(name).to_dict() for name in names]
    arguments = transformers.TrainingArguments(str(tmp_path), use_cpu=True)
    for config in [*configs, dataclasses.asdict(arguments)]:
        assert redact_config(config) == config
        assert redact_text(str(config)) == str(config)
    arguments.hub_token = SECRET
    assert redact_config(dataclasses.asdict(arguments))["hub_token"] == "***"


def test_names_of_layers_do_not_mask_their_values():
    facts = {"secret_encoder": ("Linear", 3), "attn.api_key": [f"password={SECRET}"]}
    expected = {"secret_encoder": ("Linear", 3), "attn.api_key": ["password=***"]}
    assert redact_strings(facts) == expected


PIECES = [
    *("a", "A", "1", " ", "\n", "-", ".", ":", "=", "@", "/", "'", '"', "\\", "(", "[", "<", ">"),
    *("://", "key", "key=", "token ", "token:", "password", "password:\n", "--token ", "eyJ", "M"),
    *("key='", "key=(", 'key="""', 'key=\\"', "a:b@", "hooks/", "sk-", "Bearer ", "-u a:", "\t"),
    *("key=a or '", "'--key',", "'--key',default='", "login ", "wandb login --a ", "a:1/"),
    *("login(", "login('", "login(a,", "mysql ", "curl -u ", "echo ", "docker run ", "'zip', "),
    "-----BEGIN PRIV" + "ATE KEY-----",
]


@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_no_text_makes_masking_fail(text):
    redact_text(text)
    redact_config({text: [text, text]}, text)
    assert len(redact_command([text, text])) == 2


@pytest.mark.slow
def test_long_hostile_text_takes_linear_time():
    def seconds(text):
        start = time.process_time()
        redact_text(text)
        redact_config(text, "my_key")
        return time.process_time() - start

    for first in ("", "://", "key=", "token ", "a:b@"):
        for piece in PIECES:
            short = seconds(first + piece * (2_500 // len(piece)) + "!@")
            long = seconds(first + piece * (40_000 // len(piece)) + "!@")
            # Quadratic time would be 256 times longer.
            assert long < 64 * max(short, 0.005), (first, piece)
