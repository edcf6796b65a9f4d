from typing import Any

Event: Any
GraphDef: Any
HParamsData: Any
PRCurveData: Any
SessionLog: Any
Summary: Any
